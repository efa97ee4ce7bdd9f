"""The weights that a run started from: recording them, finding them again, and noticing if they have changed."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription, describe_model
from llm_rl.records import Row
from llm_rl.runs.checkpoints import checksums
from llm_rl.runs.folder import RunFolder, enclosing_run

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


def start_record(model: ModelDescription) -> Row:
    """Returns the record of the starting weights for run.json, with a hub revision or a checksum for each entry.

    Its "model" entry is what `model.name` names. Its "base" entry differs only if that is an adapter.
    """

    def entry(name: str) -> Row:
        return {"name": name} | ({"revision": model.revisions[name]} if name in model.revisions else _checksum(name))

    return {"model": entry(model.adapter or model.base), "base": entry(model.base)}


def pinned_revisions(start: Row) -> dict[str, str]:
    """Takes a `start_record`. Returns the commit of each hub model in it, by name."""
    return {entry["name"]: entry["revision"] for entry in start.values() if "revision" in entry}


def describe(name: str, revisions: Mapping[str, str] | None = None) -> ModelDescription:
    """Like `describe_model`, but an adapter from a run's checkpoints gets the base weights it was trained on."""
    run = enclosing_run(Path(name))
    if not (run and Path(name, "adapter_config.json").is_file()):
        return describe_model(name, revisions=revisions)
    start = run.start()
    base = _verified(run, start["base"]) if "base" in start else describe_start(run).base
    return describe_model(name, base, pinned_revisions(start) | dict(revisions or {}))


def describe_start(run: RunFolder) -> ModelDescription:
    """Describes the model that the run started from. Raises InputError if its weights are gone or have changed."""
    start = run.start()
    name = _verified(run, start["model"])
    if "base" not in start:  # format 1
        return describe(name)
    return describe_model(name, _verified(run, start["base"]), pinned_revisions(start))


def start_name(run: RunFolder) -> str:
    """Returns the likely current path or hub name of the starting model, without reading its weights."""
    entry = run.start()["model"]
    return next(iter(_places(run, entry)), entry["name"])


def start_difference(run: RunFolder, model: ModelDescription) -> str | None:
    """Returns a message on how `model` differs from the run's starting model, or None if it does not."""
    now = start_record(model)
    for part, recorded in run.start().items():
        name = now[part]["name"]
        if "checksum" not in recorded:
            if name not in (recorded["name"], *_places(run, recorded)):
                return f"model.name was {recorded['name']!r} and is now {name!r}"
        elif recorded["checksum"] != now[part].get("checksum"):
            return f"model.name had other weights, from {recorded['name']}, than {name} holds now"
    return None


def _places(run: RunFolder, entry: Row) -> list[str]:
    if not Path(entry["name"]).is_absolute():  # a name on the hub
        return [entry["name"]]
    return [str(path) for name in (entry["name"], entry.get("as_given")) if name for path in run.locate(name)]


def _verified(run: RunFolder, entry: Row) -> str:
    if not (places := _places(run, entry)):
        raise InputError(f"{run.path} started from {entry['name']}, which is gone. Put it back there.")
    for place in places:
        if "checksum" not in entry or _checksum(place)["checksum"] == entry["checksum"]:
            return place
    raise InputError(f"The weights in {places[0]} have changed since {run.path} started from them. Put them back.")


def _checksum(folder: str) -> Row:
    files = sorted(path for pattern in _WEIGHT_FILES for path in Path(folder).glob(pattern) if path.is_file())
    return {"checksum": _read_once(folder, tuple((path.name, path.stat().st_ctime_ns) for path in files))}


@cache
def _read_once(folder: str, files: tuple[tuple[str, int], ...]) -> str:
    """Returns a checksum of the folder's files, and caches it.

    `files` holds each file's name and time of last change, so that a changed file is read again.
    """
    return "-".join(f"{crc:08x}" for crc in checksums(Path(folder), [name for name, _ in files]).values())
