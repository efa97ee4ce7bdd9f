"""A run's folder: its lock, its manifest (run.json), its logs and the paths of its checkpoints."""

import json
import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llm_rl.config.recipe_files import yaml_text
from llm_rl.errors import InputError, printable, writing_to
from llm_rl.records import Row
from llm_rl.runs.formats import FORMAT_VERSION, read_manifest
from llm_rl.runs.history import Period, describe_changes, extended
from llm_rl.runs.writable import refusing_unwritable

SYNC_FOLDER = "sync"
"""The subfolder through which weights are passed to sampling servers."""
TRAINING = "training"
"""A checkpoint's subfolder with all the state that resuming needs."""
MASTERS = "masters"
"""What remains of that subfolder when only its fp32 master weights are kept."""

_MANIFEST = "run.json"
_LOCK = ".lock"


class RunFolder:
    """Reads and writes the folder at `run.dir`. Creating this object touches nothing; a trainer calls `claim` first."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock = FileLock(self.path / _LOCK, blocking=False)

    def claim(self) -> None:
        """Creates and locks the folder. Raises InputError, and changes nothing, if it holds anything but a run."""
        self.has_work_to_lose()
        with refusing_unwritable(self.path, "Set another run.dir."):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                message = f"Another process is training in {self.path}. Stop it, or set another run.dir."
                raise InputError(message) from None
        # Delete what a killed process left behind. Do it first, since it may be what fills the disk.
        for path in [*self.path.glob("checkpoints/.*.partial"), *self.path.glob(SYNC_FOLDER)]:
            shutil.rmtree(path)

    def release(self) -> None:
        self._lock.release()

    def has_work_to_lose(self) -> bool:
        """Whether it holds a run that has trained. Raises InputError if no run can start or resume in it."""
        fix = "Set run.dir to a new folder"
        if not self.holds_a_run():
            ours = {_LOCK, partial_path(self.path / _MANIFEST).name}
            if self.path.is_file() or any(path.name not in ours for path in self.path.glob("*")):
                raise InputError(f"{self.path} is not empty and is not a run folder. {fix}.")
            return False
        if self._manifest()["has_saved"] and not self.checkpoint_steps():
            raise InputError(f"{self.path} holds a run whose checkpoints are gone. {fix}, or put them back.")
        return bool(self.checkpoint_steps()) or any(row["reward"] is not None for row in self.read("metrics"))

    def begin(self, identity: Mapping[str, Any], start: Row, period: Period) -> None:
        """Records a start or a resume, and deletes the logs of any steps that will now be run again.

        `identity` is from `RunPlan.identity`, `start` from `start_record`, and `period` has the settings from now on.
        """
        step = period.first_step - 1
        earlier = self._manifest() if step else {}
        history = extended(self.history() if step else [], period)
        self._write_manifest(
            {
                "has_saved": step > 0,
                "has_finished": False,
                "last_step": period.last_step,
                "located_at": str(self.path.resolve()),
                "started_in": os.path.relpath(Path.cwd(), self.path.resolve()),
                "identity": identity,
                "start": start,
                "history": [asdict(each) for each in history],
                "evaluated_under": earlier.get("evaluated_under"),
            }
        )
        notes = describe_changes(history)
        notes = [f"These settings hold from step {history[-1].first_step}.", *notes] if notes else []
        header = "".join(f"# {printable(note)}\n" for note in notes)
        replace_text(self.path / "recipe.yaml", header + yaml_text(period.recipe))
        kept = range(step + 1 if step else 0)
        for name in ("metrics", "eval", "trained"):
            self.rewrite(name, [row for row in self.read(name) if row["step"] in kept])
        for path in self.path.glob("rollouts/*.jsonl"):
            if (match := re.fullmatch(r"(?:step|eval)-(\d+)", path.stem)) and int(match[1]) not in kept:
                path.unlink()

    def mark_saved(self) -> None:
        """Records that a checkpoint was saved. If all checkpoints vanish later, the run refuses to start over."""
        self._write_manifest(self._manifest() | {"has_saved": True})

    def mark_finished(self) -> None:
        if not self.has_finished():
            self._write_manifest(self._manifest() | {"has_finished": True})

    def has_finished(self) -> bool:
        """Whether its last step is trained, saved and evaluated."""
        return self.holds_a_run() and self._manifest()["has_finished"]

    def append(self, name: str, row: Row) -> None:
        """Adds a row to `name`.jsonl."""
        path = self.path / f"{name}.jsonl"
        with writing_to(path), path.open("a", encoding="utf-8") as file:
            file.write(_lines([row]))

    def rewrite(self, name: str, rows: Iterable[Row]) -> None:
        """Replaces `name`.jsonl with these rows, atomically."""
        replace_text(self.path / f"{name}.jsonl", _lines(rows))

    def write_rollouts(self, name: str, rows: Iterable[Row]) -> None:
        """Writes rollouts/`name`.jsonl, where `name` is such as "step-3" or "eval-3"."""
        self.rewrite(f"rollouts/{name}", rows)

    def read(self, name: str) -> list[Row]:
        """Returns the rows of `name`.jsonl, if it exists. A last line that a crash cut short is left out."""
        path = self.path / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def has_evaluation(self, step: int) -> bool:
        return any(row["step"] == step for row in self.read("eval"))

    def evaluation_conditions(self) -> Row:
        """Returns the settings under which the rows of eval.jsonl were sampled and graded."""
        return self._manifest()["evaluated_under"]

    def record_evaluation_conditions(self, conditions: Row) -> None:
        self._write_manifest(self._manifest() | {"evaluated_under": conditions})

    def set_evaluations_aside(self, keep: Collection[int]) -> None:
        """Moves the evaluations of all steps but `keep`, with their replies, to a new folder under superseded/."""
        rows = self.read("eval")
        name = next(name for number in count(1) if not (self.path / (name := f"superseded/{number}")).exists())
        self.rewrite(f"{name}/eval", [row for row in rows if row["step"] not in keep])
        self.rewrite("eval", [row for row in rows if row["step"] in keep])
        for path in self.path.glob("rollouts/eval-*.jsonl"):
            if path.stem not in {f"eval-{step}" for step in keep}:
                path.rename(self.path / name / path.name)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in increasing order."""
        numbers = (path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def holds_a_run(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    def identity(self) -> Row:
        """Returns the `RunPlan.identity` that the run recorded."""
        return self._manifest()["identity"]

    def start(self) -> Row:
        """Returns the record of the weights that the run started from. See `start_record`."""
        return self._manifest()["start"]

    def history(self) -> list[Period]:
        """Returns the run's periods of unchanged settings, oldest first."""
        return [Period(**period) for period in self._manifest()["history"]]

    def locate(self, name: str) -> list[Path]:
        """Takes a path from the run's recipe. Returns where it exists now: in place, or moved along with the run."""
        manifest = self._manifest()
        here = self.path.resolve()
        original = os.path.normpath(Path(manifest["located_at"], manifest.get("started_in", Path.cwd()), name))
        moved = os.path.normpath(here / os.path.relpath(original, manifest["located_at"]))
        places = [original, moved] if Path(name).is_absolute() else [moved, original]
        return [Path(place).resolve() for place in dict.fromkeys(places) if Path(place).exists()]

    def last_step(self) -> int | None:
        """Returns the final step as planned when the run last started, or None if that cannot be read."""
        with suppress(InputError, OSError):
            return self._manifest().get("last_step")
        return None

    def _manifest(self) -> Row:
        return read_manifest(self.path / _MANIFEST)

    def _write_manifest(self, fields: Row) -> None:
        manifest = {"format": FORMAT_VERSION} | fields
        replace_text(self.path / _MANIFEST, json.dumps(manifest, indent=2) + "\n")


def enclosing_run(path: Path) -> RunFolder | None:
    """Returns the run whose checkpoints/ folder contains the path, or None."""
    ways = (Path(os.path.abspath(path)), path.resolve())  # checkpoints/ may be a link to another disk
    folders = (
        RunFolder(each.parent.resolve()) for way in ways for each in (way, *way.parents) if each.name == "checkpoints"
    )
    return next((folder for folder in folders if folder.holds_a_run()), None)


def _lines(rows: Iterable[Row]) -> str:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return "".join(json.dumps({key: plain(value) for key, value in row.items()}, default=str) + "\n" for row in rows)


def partial_path(path: Path) -> Path:
    """Returns the hidden name that a file or checkpoint has while it is being written or deleted."""
    return path.with_name(f".{path.name}.partial")


def replace_text(path: Path, text: str) -> None:
    """Writes the file atomically: a reader sees the old text or the new, even after a crash."""
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path(path).write_text(text, encoding="utf-8")
        flush_to_disk(partial_path(path))
        partial_path(path).replace(path)


def flush_to_disk(path: Path) -> None:
    """Waits until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
