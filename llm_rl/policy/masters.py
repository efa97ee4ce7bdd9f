"""Reads the fp32 master weights that a checkpoint keeps beside its model. A bf16 model is their rounded copy."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from llm_rl.errors import InputError
from llm_rl.policy.tensor_files import tensor_files
from llm_rl.runs.folder import MASTERS, TRAINING

_FOLDERS = (TRAINING, MASTERS)


def master_files(checkpoint: str) -> list[Path]:
    """Returns the files that hold a checkpoint's master weights. The list is empty if it has none."""
    return next(filter(None, (tensor_files(Path(checkpoint, folder), "master") for folder in _FOLDERS)), [])


def is_checkpoint(model: str) -> bool:
    """Returns whether `model` is the path of a checkpoint in a run folder."""
    path = Path(model)
    return path.is_absolute() and path.match("checkpoints/step-*")


def read_masters(checkpoint: str, rounded: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the master weight of each parameter in `rounded`, and of no others, such as a value head's.

    Raises `InputError` unless each master rounds to the given tensor.
    """
    files = master_files(checkpoint)
    masters = {name: tensor for file in files for name, tensor in load_file(file).items()}
    for name, weight in rounded.items():
        if name not in masters or not torch.equal(masters[name].to(weight.dtype), weight):
            raise InputError(
                f"The master weights in {files[0].parent} do not match the checkpoint's {name}: one of the two has "
                "been changed or damaged. Restore it, or move that folder away to use the rounded weights."
            )
    return {name: masters[name] for name in rounded}
