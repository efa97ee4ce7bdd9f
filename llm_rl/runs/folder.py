"""A run's folder: whose it is, and its logs."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llm_rl.config import Recipe
from llm_rl.errors import InputError, writing_to
from llm_rl.recipe import recipe_text
from llm_rl.records import Row

FORMAT_VERSION = 1
SYNC_FOLDER = "sync"

_MANIFEST, _LOCK = "run.json", ".lock"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock = FileLock(self.path / _LOCK, blocking=False)

    def claim(self, identity: Mapping[str, Any]) -> None:
        """Locks the folder, if it is new or holds a run with this identity. Otherwise it is left untouched."""
        self.check(identity)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another process is training in {self.path}. Stop it, or set another run.dir.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Set another run.dir.") from None
        self.check(identity)
        # What a killed process left. It goes first, since it may be what fills the disk.
        for path in [*self.path.glob("checkpoints/.*.partial"), *self.path.glob(SYNC_FOLDER)]:
            shutil.rmtree(path)

    def release(self) -> None:
        self._lock.release()

    def begin(self, recipe: Recipe, identity: Mapping[str, Any], step: int, last_step: int) -> None:
        """Records the run, and forgets what an interrupted one logged after `step`, which will be run again."""
        origin = os.path.relpath(Path.cwd(), self.path.resolve())  # relative, so that a project can move
        self._write_manifest(
            {"has_saved": step > 0, "last_step": last_step, "started_in": origin, "identity": identity}
        )
        replace_text(self.path / "recipe.yaml", recipe_text(recipe))
        kept = range(step + 1 if step else 0)
        for name in ("metrics", "eval"):
            replace_text(self.path / f"{name}.jsonl", _lines(row for row in self.read(name) if row["step"] in kept))
        for path in self.path.glob("rollouts/*.jsonl"):
            if (match := re.fullmatch(r"(?:step|eval)-(\d+)", path.stem)) and int(match[1]) not in kept:
                path.unlink()

    def mark_saved(self) -> None:
        """From now on, a folder without checkpoints means that they were moved, and is no reason to start over."""
        self._write_manifest(self._manifest() | {"has_saved": True})

    def append(self, name: str, row: Row) -> None:
        path = self.path / f"{name}.jsonl"
        with writing_to(path), path.open("a", encoding="utf-8") as file:
            file.write(_lines([row]))

    def write_rollouts(self, name: str, rows: Iterable[Row]) -> None:
        replace_text(self.path / "rollouts" / f"{name}.jsonl", _lines(rows))

    def read(self, name: str) -> list[Row]:
        """The rows of `name`.jsonl. A last line that a crash cut short is left out."""
        path = self.path / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def has_evaluation(self, step: int) -> bool:
        return any(row["step"] == step for row in self.read("eval"))

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def holds_a_run(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    def identity(self) -> dict[str, Any]:
        return self._manifest()["identity"]

    def working_directory(self) -> Path:
        """Where the recipe's relative paths start."""
        return (self.path.resolve() / self._manifest().get("started_in", Path.cwd())).resolve()

    def last_step(self) -> int | None:
        """As planned when the run last started, if that can be read."""
        with suppress(InputError, OSError):
            return self._manifest().get("last_step")
        return None

    def _manifest(self) -> dict[str, Any]:
        try:
            stored = json.loads((self.path / _MANIFEST).read_bytes())
            version, _ = stored["format"], stored["identity"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.path / _MANIFEST} does not describe an llm-rl run. Use another folder.") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer llm-rl (format {version}). Upgrade llm-rl.")
        return stored

    def _write_manifest(self, fields: Row) -> None:
        manifest = {"format": FORMAT_VERSION} | fields
        replace_text(self.path / _MANIFEST, json.dumps(manifest, indent=2) + "\n")

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuses a folder that holds anything but this run."""
        manifest, fix = self.path / _MANIFEST, "Set run.dir to a new folder"
        if not manifest.exists():
            ours = {_LOCK, _partial(manifest).name}
            if self.path.is_file() or any(path.name not in ours for path in self.path.glob("*")):
                raise InputError(f"{self.path} is not empty and is not a run folder. {fix}.")
            return
        stored = self._manifest()
        previous = stored["identity"]
        if not self.checkpoint_steps():
            if stored["has_saved"]:
                raise InputError(f"{self.path} holds a run whose checkpoints are gone. {fix}, or put them back.")
            if not self.read("metrics"):
                return  # it never took a step, so there is nothing to lose
        # A key that only one side has belongs to another loss type, whose name differs too, or to another release.
        changed = [key for key in identity if key in previous and identity[key] != previous[key]]
        if changed:
            details = "; ".join(f"{key} was {previous[key]!r} and is now {identity[key]!r}" for key in changed[:4])
            raise InputError(f"{self.path} holds another run: {details}. {fix}, or undo the change to resume.")


def _lines(rows: Iterable[Row]) -> str:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return "".join(json.dumps({key: plain(value) for key, value in row.items()}, default=str) + "\n" for row in rows)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def replace_text(path: Path, text: str) -> None:
    """A reader, or a crash, sees the old file or the new one."""
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _partial(path).write_text(text, encoding="utf-8")
        flush_to_disk(_partial(path))
        _partial(path).replace(path)


def flush_to_disk(path: Path) -> None:
    """A file's contents, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
