"""Finds the language model inside a multimodal checkpoint, and translates names between the two.

`AutoModelForCausalLM` loads Qwen3.5 without its vision tower, and names its layers `model.layers`. That is the
"trained" model. The checkpoint's own class, `Qwen3_5ForConditionalGeneration`, has the tower and names the same layers
`model.language_model.layers`. That is the "whole" model. For a text-only checkpoint, the two are the same.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)


def is_multimodal(config: Any) -> bool:
    """Returns whether the checkpoint was saved from a class that takes images as well as text."""
    if config.get_text_config() is config or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__ in (config.architectures or ())


def loads_without_towers(config: Any) -> bool:
    """Returns whether the trained model and the whole one are different classes."""
    kind = type(config)
    return is_multimodal(config) and MODEL_FOR_CAUSAL_LM_MAPPING[kind] is not MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]


def auto_class(config: Any, whole: bool) -> Any:
    """Returns the transformers class that loads the whole model, or the trained one."""
    return AutoModelForImageTextToText if whole and loads_without_towers(config) else AutoModelForCausalLM


def skeleton(config: Any, whole: bool = False) -> Any:
    """Returns the model on the meta device, with no weights."""
    with torch.device("meta"):
        return auto_class(config, whole).from_config(copy.deepcopy(config))


@dataclass(frozen=True)
class Names:
    """Translates the names of modules and tensors between the trained model and the whole one."""

    parts: dict[str, str]
    """Maps the trained model's names for its decoder and output layer to the whole model's."""
    towers: tuple[str, ...]
    """The whole model's other modules, which text never passes through."""

    @classmethod
    def of(cls, config: Any) -> "Names":
        """Returns the translation for a model's config. For a text-only model, it changes no name."""
        if not is_multimodal(config):
            return cls({}, ())
        whole = skeleton(config, whole=True)
        parts = dict(zip(_text_parts(skeleton(config)), _text_parts(whole), strict=True))
        return cls(parts, tuple(_modules_beside(whole, list(parts.values()))))

    def in_whole(self, name: str) -> str:
        """Takes a name in the trained model, and returns the name in the whole one."""
        return _moved(name, self.parts)

    def in_trained(self, name: str) -> str:
        """Takes a name in the whole model, and returns the name in the trained one."""
        return _moved(name, {theirs: ours for ours, theirs in self.parts.items()})

    def is_in_tower(self, name: str) -> bool:
        """Returns whether a name in the whole model belongs to a tower."""
        return any(_is_within(name, tower) for tower in self.towers)

    def put_into_whole(self, trained: nn.Module, whole: nn.Module) -> None:
        """Replaces the language model of `whole` with that of `trained`. The modules are shared, not copied."""
        for ours, theirs in self.parts.items():
            whole.set_submodule(theirs, trained.get_submodule(ours))

    def put_into_trained(self, whole: nn.Module, trained: nn.Module) -> None:
        """Replaces the language model of `trained` with that of `whole`. The modules are shared, not copied."""
        for ours, theirs in self.parts.items():
            trained.set_submodule(ours, whole.get_submodule(theirs))


def _text_parts(model: Any) -> tuple[str, str]:
    """Returns the names of the model's decoder and of its output layer."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def _modules_beside(module: nn.Module, parts: list[str], prefix: str = "") -> Iterator[str]:
    for child_name, child in module.named_children():
        name = prefix + child_name
        if not any(_is_within(part, name) for part in parts):
            yield name
        elif name not in parts:
            yield from _modules_beside(child, parts, f"{name}.")


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def _moved(name: str, moves: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in moves.items() if _is_within(name, old)), name)
