"""LoRA through peft: attaching an adapter, switching to the starting policy, and writing the adapter out."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm_rl.config import LoraConfig
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.shards import gathered, is_sharded

_TRAINED, _REFERENCE = "default", "reference"


def adapter_settings(description: ModelDescription, config: LoraConfig) -> Any:
    """The peft configuration to train with, checked against the model without loading weights."""
    if description.adapter:
        return _continued_settings(description.adapter, config)
    skeleton = description.skeleton()
    linear = {
        name: module
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not skeleton.get_output_embeddings()
    }
    choices = sorted({name.rpartition(".")[2] for name in linear})
    for target in config.targets or []:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise InputError(f"model.lora.targets: '{target}' is no inner linear layer. Choose from {choices}.")
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=config.targets or choices,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )


def lora_of(description: ModelDescription) -> dict[str, int] | None:
    """The `model.lora` under which this model's adapter stays an adapter, if it has one that can."""
    settings = description.adapter and peft.PeftConfig.from_pretrained(description.adapter)
    return {"rank": settings.r} if settings and _is_plain(settings) else None


def _is_plain(settings: Any) -> bool:
    extras = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "trainable_token_indices", "lora_bias")
    return settings.peft_type == "LORA" and settings.bias == "none" and not any(getattr(settings, e) for e in extras)


def _continued_settings(adapter: str, config: LoraConfig) -> Any:
    settings = peft.PeftConfig.from_pretrained(adapter)
    fix = "or set model.lora=null to merge it and tune all weights"
    if not _is_plain(settings):
        raise InputError(f"Only a plain LoRA adapter can be trained further. Start from another than {adapter}, {fix}.")
    targets_differ = config.targets and set(config.targets) != set(settings.target_modules)
    if config.rank != settings.r or config.alpha not in (None, settings.lora_alpha) or targets_differ:
        raise InputError(
            f"The adapter {adapter} has rank {settings.r} and alpha {settings.lora_alpha}, and its targets are fixed. "
            f"Set model.lora='{{rank: {settings.r}}}' to train it further, {fix}."
        )
    settings.inference_mode = False
    return settings


def merge_adapter(model: Any, adapter: str) -> Any:
    wrapped = peft.PeftModel.from_pretrained(model, adapter)
    if any(map(is_sharded, model.parameters())):
        for layer in model.modules():
            if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
                with gathered(layer.parameters(), to_change=True):
                    layer.merge()
        return wrapped.unload().requires_grad_(True)
    return wrapped.merge_and_unload().requires_grad_(True)


class Adapter:
    """The trained adapter, placed inside `model`. It is never merged in place, so the base weights never change."""

    def __init__(self, model: Any, settings: Any, start_from: str | None, seed: int) -> None:
        # The adapter computes in the model's dtype; the learner keeps its fp32 master copy.
        options: dict[str, Any] = {"autocast_adapter_dtype": False}
        if start_from:
            self._peft = peft.PeftModel.from_pretrained(model, start_from, is_trainable=True, **options)
            self._peft.load_adapter(start_from, _REFERENCE, **options)
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self._peft = peft.get_peft_model(model, copy.deepcopy(settings), **options)
        self._peft.set_adapter(_TRAINED)
        self.settings = self._peft.peft_config[_TRAINED]
        self.settings.base_model_name_or_path = model.name_or_path

    @contextmanager
    def as_it_started(self) -> Iterator[None]:
        if _REFERENCE not in self._peft.peft_config:
            with self._peft.disable_adapter():
                yield
            return
        self._peft.set_adapter(_REFERENCE)
        try:
            yield
        finally:
            self._peft.set_adapter(_TRAINED)


def can_merge(model: Any) -> bool:
    """Not where an adapter sits on an embedding, which may be tied to the output layer."""
    return not any(hasattr(layer, "lora_A") for layer in (model.get_input_embeddings(), model.get_output_embeddings()))


@torch.no_grad()
def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a plain model that computes the same. They are copies: the base weights never change."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if ".lora_" in name:
            continue
        owner, _, kind = name.partition(".base_layer.")
        if kind != "weight":
            with gathered([tensor]):
                merged = tensor.detach()
        else:
            layer = model.get_submodule(owner)
            down, up = layer.lora_A[_TRAINED].weight, layer.lora_B[_TRAINED].weight
            with gathered([tensor, down, up]):
                change = (up.float() @ down.float()).mul_(layer.scaling[_TRAINED])
                merged = (change.T if layer.fan_in_fan_out else change).add_(tensor).to(tensor.dtype)
        yield name.replace(".base_layer.", "."), merged


def write_adapter(settings: Any, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Writes trained parameters, named as in the model, in the form that peft and vLLM load."""
    settings.save_pretrained(folder)
    tensors = {
        "base_model.model." + name.replace(f".{_TRAINED}.", "."): tensor.to("cpu", copy=True)
        for name, tensor in weights
    }
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
