"""Writes a stream of weights as a Hugging Face checkpoint."""

import json
import re
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from llm_rl.policy.description import ModelDescription
from llm_rl.policy.loading import is_tied, set_tying
from llm_rl.policy.tensor_files import NamedTensors, write_tensors

_LAYER = re.compile(r".*?\.\d+\.|.*")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def as_in_checkpoint(model: Any, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Yields `weights` with the names and shapes that a checkpoint's files use.

    transformers renames, fuses and splits some tensors as it loads them. It never does so across layers, so this undoes
    it one layer at a time.
    """
    for _, layer in groupby(weights, key=lambda pair: _LAYER.findall(pair[0])[0]):
        yield from revert_weight_conversion(model, dict(layer)).items()


def write_model(model: Any, weights: NamedTensors, folder: Path) -> None:
    """Writes the same files as `save_pretrained`, without needing all weights in memory at once."""
    model.config.architectures = [type(model).__name__]
    if getattr(model.config, "tie_word_embeddings", False) and not is_tied(model):
        set_tying(model.config, False)  # otherwise vLLM skips the output layer's own weights
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    tensors = model.state_dict(keep_vars=True)
    tied = {name for name, source in model.all_tied_weights_keys.items() if tensors[name] is tensors[source]}
    files = write_tensors(as_in_checkpoint(model, (pair for pair in weights if pair[0] not in tied)), folder, "model")
    if len(names := set(files.values())) > 1:
        index = {"metadata": {"total_size": sum((folder / n).stat().st_size for n in names)}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_processors(model: Any, source: ModelDescription, folder: Path) -> None:
    """Copies the image and audio settings of a multimodal model. vLLM does not load such a model without them."""
    if model.config.get_text_config() is not model.config:
        for filename in _PROCESSOR_FILES:
            if path := source.base_file(filename):
                shutil.copyfile(path, folder / filename)
