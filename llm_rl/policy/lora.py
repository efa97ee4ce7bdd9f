"""LoRA through peft: choosing an adapter's settings, attaching it, and switching to the starting policy."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm_rl.config.schema import LoraConfig
from llm_rl.errors import InputError
from llm_rl.policy.adapter_files import TRAINED, AdapterFormat, SavedAdapter
from llm_rl.policy.adapter_files import write_adapter as write_adapter
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.masters import master_files, read_masters
from llm_rl.policy.multimodal import Names
from llm_rl.policy.shards import gathered

_REFERENCE = "reference"
# An adapter that uses any of these peft options can be merged, but not trained further.
_EXTRAS = (
    "use_dora",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "trainable_token_indices",
    "lora_bias",
    "ensure_weight_tying",
)


def adapter_settings(description: ModelDescription, config: LoraConfig) -> Any:
    """Returns the peft config to train with. It is checked against the model without loading any weights."""
    if description.adapter:
        return _continued_settings(description, config)
    skeleton = description.skeleton()
    names = Names.of(description.config)
    linear = {
        name: module
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not skeleton.get_output_embeddings()
        if not names.is_in_tower(name)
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
        exclude_modules=_towers_pattern(names),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )


def _towers_pattern(names: Names) -> str | None:
    """Returns a pattern that keeps the adapter off the towers, whose layers are often named like the text model's."""
    return rf"({'|'.join(map(re.escape, names.towers))})\..*" if names.towers else None


def _saved_settings(description: ModelDescription) -> Any:
    revision = description.revisions.get(description.adapter or "")
    return description.adapter and peft.PeftConfig.from_pretrained(description.adapter, revision=revision)


def lora_of(description: ModelDescription) -> dict[str, int] | None:
    """Returns the `model.lora` setting that loads this model's adapter unmerged, or None if that is not possible."""
    settings = _saved_settings(description)
    return {"rank": settings.r} if settings and _is_plain(settings) else None


def _is_plain(settings: Any) -> bool:
    if settings.peft_type != "LORA":
        return False
    # Other initialisations, such as PiSSA, change the base weights each time that the adapter is attached.
    leaves_base = settings.init_lora_weights in (True, False, "gaussian", "orthogonal", "eva")
    return leaves_base and settings.bias == "none" and not any(getattr(settings, extra) for extra in _EXTRAS)


def _continued_settings(description: ModelDescription, config: LoraConfig) -> Any:
    """Returns the starting adapter's own settings, or raises `InputError` if `config` contradicts them."""
    adapter = description.adapter
    settings = _saved_settings(description)
    fix = "or set model.lora=null to merge it and tune all weights"
    if not _is_plain(settings):
        raise InputError(f"Only a plain LoRA adapter can be trained further. Start from another than {adapter}, {fix}.")
    targets_differ = config.targets and _layer_kinds(config.targets) != _layer_kinds(settings.target_modules)
    if config.rank != settings.r or config.alpha not in (None, settings.lora_alpha) or targets_differ:
        raise InputError(
            f"The adapter {adapter} has rank {settings.r} and alpha {settings.lora_alpha}, and its targets are fixed. "
            f"Set model.lora='{{rank: {settings.r}}}' to train it further, {fix}."
        )
    settings.inference_mode = False
    names = Names.of(description.config)
    return _for_language_model(description.read_adapter(), settings, names) if names.parts else settings


def _layer_kinds(targets: Any) -> set[str]:
    return {target.rpartition(".")[2] for target in targets or ()}


def _for_language_model(saved: SavedAdapter, settings: Any, names: Names) -> Any:
    """Returns `settings` with the adapter's targets listed by their names in the language model.

    The adapter's own patterns match only the class that it was made on. Targets in the towers are left out.
    """

    def in_trained(targets: list[str]) -> list[str]:
        return [names.in_trained(target) for target in targets if not names.is_in_tower(target)]

    settings.target_modules = set(in_trained(saved.targeted_modules))
    settings.target_parameters = in_trained(saved.targeted_parameters) or None
    if not settings.target_modules and not settings.target_parameters:
        raise InputError("The adapter changes only layers that text does not pass through. Set model.name to another.")
    settings.exclude_modules = settings.layers_to_transform = settings.layers_pattern = None
    return settings


def exact_parameters(description: ModelDescription, saved: SavedAdapter) -> dict[str, Tensor]:
    """Returns the adapter's tensors by parameter name, in the best precision that its folder has.

    The first release of llm-rl saved a bf16 run's adapter rounded. If such a checkpoint still has its fp32 masters,
    those are returned instead.
    """
    assert description.adapter is not None
    parameters = dict(saved.parameters)
    names = Names.of(description.config)
    rounded = {
        name: tensor
        for name, tensor in parameters.items()
        if tensor.dtype == torch.bfloat16 and ".lora_" in name and not names.is_in_tower(name)
    }
    if rounded and master_files(description.adapter):
        masters = read_masters(description.adapter, {names.in_trained(name): rounded[name] for name in rounded})
        parameters |= {name: masters[names.in_trained(name)] for name in rounded}
    return parameters


class Adapter:
    """The adapter that is trained, attached inside `model`. It is never merged in place, so the base never changes."""

    def __init__(self, model: Any, settings: Any, description: ModelDescription, seed: int) -> None:
        # The adapter computes in the model's dtype; the learner keeps its fp32 master copy.
        settings = copy.deepcopy(settings)
        settings.base_model_name_or_path = None  # otherwise peft warns if the base model has moved
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._peft = peft.get_peft_model(model, settings, autocast_adapter_dtype=False)
        names = Names.of(description.config)
        self.start: dict[str, Tensor] = {}
        """The starting adapter's values of the trained parameters, in fp32, before rounding to the model's dtype."""
        self.untrained: dict[str, Tensor] = {}
        """The starting adapter's other tensors, such as those of a vision tower. They are saved unchanged."""
        config = copy.deepcopy(self._peft.peft_config[TRAINED])
        if description.adapter:
            self._peft.add_adapter(_REFERENCE, copy.deepcopy(settings), autocast_adapter_dtype=False)
            self._peft.set_adapter(TRAINED)
            saved = description.read_adapter()
            self._load(model, exact_parameters(description, saved), names)
            if names.parts:
                config = _for_both_classes(settings, saved, names)
        config.base_model_name_or_path = description.base
        config.revision = description.revisions.get(description.base)
        self.settings = AdapterFormat(config, names)
        """The format to pass to `write_adapter`."""

    @torch.no_grad()
    def _load(self, model: Any, values: dict[str, Tensor], names: Names) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for saved_name, value in values.items():
            name = names.in_trained(saved_name)
            if names.is_in_tower(name):
                self.untrained[name] = value.clone()
                continue
            if parameters[name].requires_grad:
                self.start[name] = value.to(torch.float32, copy=True)
            else:  # peft saves an embedding's own weights with its adapter
                self.untrained[names.in_whole(name)] = value.clone()
            for parameter in (parameters[name], parameters[name.replace(f".{TRAINED}", f".{_REFERENCE}")]):
                with gathered([parameter], to_change=True):
                    parameter.copy_(value)

    @contextmanager
    def as_it_started(self) -> Iterator[None]:
        """Inside this block, the model is the starting policy: the base, with the starting adapter if there was one."""
        if _REFERENCE not in self._peft.peft_config:
            with self._peft.disable_adapter():
                yield
            return
        self._peft.set_adapter(_REFERENCE)
        try:
            yield
        finally:
            self._peft.set_adapter(TRAINED)


def _for_both_classes(settings: Any, saved: SavedAdapter, names: Names) -> Any:
    """Returns settings that fit both the whole model and its language model.

    Each target is listed under both of its names, and peft ignores the ones that a class does not have.
    """
    config = copy.deepcopy(settings)

    def both(targets: list[str]) -> set[str]:
        in_trained = {names.in_trained(target) for target in targets}
        return in_trained | {target if names.is_in_tower(target) else names.in_whole(target) for target in in_trained}

    config.target_modules = both(saved.targeted_modules)
    config.target_parameters = sorted(both(saved.targeted_parameters)) or None
    if not any(map(names.is_in_tower, config.target_modules)):
        config.exclude_modules = _towers_pattern(names)
    return config


def can_merge(model: Any) -> bool:
    """Returns whether `merged_weights` works: no adapter may be on the embedding or output layer, which can be tied."""
    return not any(hasattr(layer, "lora_A") for layer in (model.get_input_embeddings(), model.get_output_embeddings()))


@torch.no_grad()
def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of a model with the adapter merged in. The model itself does not change.

    Collective: iterate to the end on all ranks.
    """
    for name, tensor in model.state_dict(keep_vars=True).items():
        if ".lora_" in name:
            continue
        owner, _, kind = name.partition(".base_layer.")
        if kind != "weight":
            with gathered([tensor]):
                merged = tensor.detach()
        else:
            layer = model.get_submodule(owner)
            down, up = layer.lora_A[TRAINED].weight, layer.lora_B[TRAINED].weight
            with gathered([tensor, down, up]):
                change = (up.float() @ down.float()).mul_(layer.scaling[TRAINED])
                merged = (change.T if layer.fan_in_fan_out else change).add_(tensor).to(tensor.dtype)
        yield name.replace(".base_layer.", "."), merged
