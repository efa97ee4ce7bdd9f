"""Writing checkpoints, and resuming from them. Each is an ordinary model folder, with the training state inside it."""

import json
import logging
import shutil
import time
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from llm_rl.errors import InputError, briefly, writing_to
from llm_rl.policy.tensor_files import NamedTensors, tensor_files, write_tensors
from llm_rl.runs.folder import TRAINING, RunFolder, flush_to_disk, partial_path

log = logging.getLogger(__name__)

_PROGRESS = f"{TRAINING}/progress.json"


@dataclass(frozen=True)
class Progress:
    """How far a run has come. A checkpoint stores it as training/progress.json."""

    step: int = 0
    prompts_seen: int = 0
    """The next position in the data's order. With `unfinished`, it is the state of the `PromptSource`."""
    optimizer_steps: int = 0
    unfinished: list[int] = field(default_factory=list)
    """Earlier positions that no step has used yet. A resumed run takes them first."""
    coefficients: dict[str, float] = field(default_factory=dict)
    """The current values of the KL coefficients that adapt to a target."""

    @property
    def prompts_used(self) -> int:
        """How many prompts the steps so far have used, including flat groups that were dropped."""
        return self.prompts_seen - len(self.unfinished)


def write_checkpoint(
    folder: RunFolder, progress: Progress, save_model: Callable[[Path], None], state: Mapping[str, NamedTensors]
) -> None:
    """Writes the checkpoint of `progress.step`. `save_model` fills a folder, and `state` holds tensors by kind.

    It is written under a temporary name, and renamed only when all of it and the run's logs are on the disk.
    """
    path = folder.checkpoint_path(progress.step)
    partial = partial_path(path)
    try:
        with writing_to(path):
            (partial / TRAINING).mkdir(parents=True)
            save_model(partial)
            for kind, tensors in state.items():
                write_tensors(tensors, partial / TRAINING, kind)
            names = sorted(str(file.relative_to(partial)) for file in partial.rglob("*.safetensors"))
            settings = (file.name for file in partial.glob("*.json"))
            record = asdict(progress) | {"crc32": checksums(partial, names), "json": sorted(settings)}
            (partial / _PROGRESS).write_text(json.dumps(record) + "\n")
            for written in (*partial.rglob("*"), partial, *folder.path.glob("*.jsonl")):
                flush_to_disk(written)
            partial.rename(path)
            flush_to_disk(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    folder.mark_saved()


def training_state_bytes(folder: RunFolder) -> int:
    """Returns the size of the training state in all of the run's checkpoints."""
    return sum(path.stat().st_size for path in folder.path.glob(f"checkpoints/step-*/{TRAINING}/*"))


def resume_point(folder: RunFolder) -> Progress:
    """Returns the progress of the newest intact checkpoint, or of step 0 if the run has no checkpoints.

    Newer checkpoints that are damaged are renamed, never deleted.
    """
    damaged: dict[Path, str] = {}
    for path in map(folder.checkpoint_path, reversed(folder.checkpoint_steps())):
        if not (path / TRAINING).is_dir():
            if damaged:
                break
            # The user may have deleted the training state on purpose, so this does not count as damage.
            raise InputError(
                f"Cannot resume from {path}, which holds only weights. Move it away to resume from an earlier "
                "checkpoint, or start a new run with model.name set to it."
            )
        try:
            progress = _verified_progress(path)
        except (FileNotFoundError, ValueError, TypeError, AttributeError) as error:
            damaged[path] = briefly(error)
            continue
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        for bad, reason in damaged.items():
            with writing_to(bad):
                moved = bad.rename(bad.with_name(f"{bad.name}.damaged-{time.time_ns()}"))
            log.warning(
                "%s is damaged (%s). It is now %s, and step %d is used.", bad, reason, moved.name, progress.step
            )
        return progress
    for path, reason in damaged.items():
        raise InputError(
            f"Cannot resume from {path} ({reason}), and there is no intact checkpoint before it. "
            "Restore it, or start a new run with model.name set to a checkpoint."
        )
    return Progress()


def state_reader(path: Path) -> Callable[[str, str], Tensor]:
    """Returns a function that reads one tensor of the checkpoint's training state, by kind and parameter name."""

    @cache
    def files_of(kind: str) -> dict[str, Path]:
        return {name: file for file in tensor_files(path / TRAINING, kind) for name in safe_open(file, "pt").keys()}  # noqa: SIM118

    def read(kind: str, name: str) -> Tensor:
        if name not in files_of(kind):
            raise InputError(f"{path} has no {kind} for {name}: the model has changed. Set run.dir to a new folder.")
        return safe_open(files_of(kind)[name], "pt").get_tensor(name)

    return read


def _verified_progress(path: Path) -> Progress:
    record = json.loads((path / _PROGRESS).read_bytes())
    expected = record.pop("crc32", {})
    for name, checksum in checksums(path, list(expected)).items():
        if checksum != expected[name]:
            raise ValueError(f"{name} has changed")
    for name in record.pop("json", []):  # users may edit these, so they only have to parse
        json.loads((path / name).read_bytes())
    progress = Progress(**{field.name: record[field.name] for field in fields(Progress) if field.name in record})
    if path.name != f"step-{progress.step}":
        raise ValueError(f"it holds step {progress.step}")
    return progress


def checksums(folder: Path, names: list[str]) -> dict[str, int]:
    """Returns the CRC-32 of each named file in the folder."""

    def crc32(name: str) -> int:
        checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
        return checksum

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(crc32, names), strict=True))
