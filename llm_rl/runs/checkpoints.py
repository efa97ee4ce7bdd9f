"""A checkpoint: a model that loads as it is, and beside it all that training needs to go on."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from llm_rl.errors import InputError

_TRAINING = "training"


@dataclass(frozen=True)
class Progress:
    step: int = 0
    prompts_seen: int = 0
    optimizer_steps: int = 0


def write_checkpoint(
    path: Path,
    progress: Progress,
    save_model: Callable[[Path], None],
    state: Mapping[str, Iterable[tuple[str, Tensor]]],
) -> None:
    """The folder gets its name only once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    (partial / _TRAINING).mkdir(parents=True)
    save_model(partial)
    for kind, tensors in state.items():
        save_file({name: tensor.cpu() for name, tensor in tensors}, partial / _TRAINING / f"{kind}.safetensors")
    (partial / _TRAINING / "progress.json").write_text(json.dumps(asdict(progress)) + "\n")
    for file in filter(Path.is_file, partial.rglob("*")):
        with file.open("r+b") as handle:
            os.fsync(handle)
    partial.rename(path)


def read_progress(path: Path) -> Progress:
    with _reading(path):
        return Progress(**json.loads((path / _TRAINING / "progress.json").read_bytes()))


def read_state(path: Path, kind: str, name: str) -> Tensor:
    with _reading(path), safe_open(path / _TRAINING / f"{kind}.safetensors", "pt") as file:
        return file.get_tensor(name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot resume from {path}: {error}. Move that checkpoint away to resume from the one before it, "
            "or start a new run with model.name set to it."
        ) from None
