"""A stream of a model's weights, under the names and in the files of a Hugging Face checkpoint."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from llm_rl.tensor_files import NamedTensors, write_tensors

_LAYER = re.compile(r".*?\.\d+\.|.*")


def as_in_checkpoint(model: Any, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """transformers renames, fuses and splits some tensors as it loads them, but never across layers."""
    for _, layer in groupby(weights, key=lambda pair: _LAYER.findall(pair[0])[0]):
        yield from revert_weight_conversion(model, dict(layer)).items()


def write_model(model: Any, weights: NamedTensors, folder: Path) -> None:
    """What `save_pretrained` writes. That would need all weights at once."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    tensors = model.state_dict(keep_vars=True)
    tied = {name for name, source in model.all_tied_weights_keys.items() if tensors[name] is tensors[source]}
    files = write_tensors(as_in_checkpoint(model, (pair for pair in weights if pair[0] not in tied)), folder, "model")
    if len(names := set(files.values())) > 1:
        index = {"metadata": {"total_size": sum((folder / n).stat().st_size for n in names)}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
