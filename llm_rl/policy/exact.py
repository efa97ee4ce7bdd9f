"""Reads a model in fp32 with no rounding. Full tuning starts from these weights, and `export` writes them."""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.loading import is_stored_in_bf16, is_tied, read_base, set_tying
from llm_rl.policy.lora import exact_parameters
from llm_rl.policy.masters import is_checkpoint, master_files, read_masters
from llm_rl.policy.multimodal import Names
from llm_rl.policy.shards import gathered, whole_shape
from llm_rl.policy.tensor_files import explaining_unreadable_weights


def has_masters(description: ModelDescription) -> bool:
    """Returns whether the model is a bf16 checkpoint that still has its fp32 master weights.

    It is false for the base of an adapter, because the adapter was trained on the rounded base.
    """
    is_rounded = description.config.dtype == torch.bfloat16
    return is_rounded and not description.adapter and bool(master_files(description.base))


def has_lost_masters(description: ModelDescription) -> bool:
    """Returns whether the model is a run's checkpoint that has only bf16 weights left."""
    name = description.adapter or description.base
    if not is_checkpoint(name) or master_files(name):
        return False
    if description.adapter:
        return all(tensor.dtype == torch.bfloat16 for tensor in description.read_adapter().tensors.values())
    return description.config.dtype == torch.bfloat16


def exact_model(description: ModelDescription) -> Any:
    """Returns the whole model on the CPU in fp32, with its adapter merged in or its master weights in place."""
    if has_masters(description):
        model = read_base(description, torch.bfloat16, whole=True)
        parameters = dict(model.named_parameters())
        with explaining_unreadable_weights(description.base):
            masters = read_masters(description.base, parameters)
        for name, master in masters.items():
            parameters[name].data = master
        return model.float()
    model = read_base(description, torch.float32, whole=True)
    if description.adapter:
        with explaining_unreadable_weights(description.adapter):
            _merge_adapter(model, description)
    return model


@torch.no_grad()
def _merge_adapter(whole: Any, description: ModelDescription) -> None:
    saved = description.read_adapter()
    names = Names.of(description.config)
    model = whole
    if not saved.is_for_whole:
        model = description.skeleton()
        names.put_into_trained(whole, model)
    shared = whole.get_input_embeddings().weight
    was_tied = is_tied(whole)
    wrapped = peft.PeftModel(model, copy.deepcopy(saved.config))
    peft.set_peft_model_state_dict(wrapped, saved.tensors)
    model.load_state_dict(exact_parameters(description, saved), strict=False)
    for layer in model.modules():
        # Merging into a tied weight would change both the embedding and the output layer.
        if isinstance(layer, BaseTunerLayer) and was_tied and _weight_of(layer) is shared:
            layer.get_base_layer().weight = nn.Parameter(shared.clone())
    wrapped.merge_and_unload()
    if model is not whole:
        names.put_into_whole(model, whole)
    if was_tied:
        embedding, output_layer = whole.get_input_embeddings(), whole.get_output_embeddings()
        if torch.equal(embedding.weight, output_layer.weight):
            output_layer.weight = embedding.weight
        set_tying(whole.config, is_tied(whole))


def _weight_of(layer: Any) -> Any:
    return getattr(layer.get_base_layer(), "weight", None)


class ExactStart:
    """Broadcasts `exact_model` to all ranks, one tensor at a time. Only the main rank reads it, into host memory.

    Every method is collective: call it on all ranks.
    """

    def __init__(self, description: ModelDescription, ranks: Ranks) -> None:
        self._description = description
        self._ranks = ranks

    @cached_property
    def _model(self) -> Any:
        return exact_model(self._description)

    def is_needed_to_load(self, dtype: torch.dtype) -> bool:
        """Returns whether loading the base's own files in `dtype` would give other weights than the exact ones."""
        source = self._description
        return self._ranks.on_main(lambda: bool(source.adapter) or (dtype == torch.float32 and has_masters(source)))

    def is_finer_than_bf16(self) -> bool:
        """Returns whether rounding the exact weights to bf16 could change them."""
        source = self._description
        return self._ranks.on_main(lambda: bool(source.adapter) or has_masters(source) or not is_stored_in_bf16(source))

    def is_untied(self) -> bool:
        """Returns whether merging an adapter has made the output layer differ from the embedding it was tied to."""
        was_tied = getattr(self._description.config, "tie_word_embeddings", False)
        return self._ranks.on_main(lambda: was_tied and not is_tied(self._model))

    def values_of(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields the exact fp32 value of each of the trained model's `tensors`, by name."""
        self._ranks.on_main(
            lambda: self._model is None
        )  # reads the model in such a way that a failure reaches all ranks
        exact = self._model.state_dict() if self._ranks.is_main else {}
        names = Names.of(self._description.config)
        for name, tensor in tensors.items():
            value = exact[names.in_whole(name)] if self._ranks.is_main else torch.empty(whole_shape(tensor))
            yield name, self._ranks.broadcast(value.contiguous())

    @torch.no_grad()
    def copy_into(self, model: nn.Module) -> None:
        """Overwrites the model's floating-point tensors with the exact values, rounded to their own dtype."""
        tensors = {name: t for name, t in model.state_dict(keep_vars=True).items() if t.is_floating_point()}
        for name, value in self.values_of(tensors):
            with gathered([tensors[name]], to_change=True):
                tensors[name].copy_(value)
