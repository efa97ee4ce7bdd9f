"""The policy under training, with its frozen reference."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from llm_rl.config import Recipe
from llm_rl.errors import InputError, briefly, is_out_of_memory
from llm_rl.policy import lora, shards
from llm_rl.policy.description import ModelDescription, compute_dtype
from llm_rl.policy.saving import write_model
from llm_rl.policy.scorers import Scorer, choose_scorer, twice_differentiable_scorer
from llm_rl.policy.value_head import WithValues
from llm_rl.ranks import Ranks
from llm_rl.tensor_files import NamedTensors


@dataclass
class Policy:
    """The model stays in eval mode throughout, so that dropout never runs."""

    description: ModelDescription
    scorer: Scorer
    adapter: lora.Adapter | None
    frozen_copy: nn.Module | None
    module: nn.Module
    """What an engine trains: the scorer, with a value head if there is one."""

    @property
    def model(self) -> Any:
        return self.scorer.model

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        head = self.module.value_head.named_parameters("value_head") if isinstance(self.module, WithValues) else ()
        return self._trained_in_model() | dict(head)

    def _trained_in_model(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def weights(self, merged: bool = False) -> Iterator[tuple[str, Tensor]]:
        """What a sampler needs to become this policy: the adapter, or every tensor, tied ones under each name.

        With `merged`, an adapter is added into copies of the base weights. Every rank must take them all.
        """
        if merged and self.adapter:
            return lora.merged_weights(self.model)
        tensors = self._trained_in_model() if self.adapter else self.model.state_dict(keep_vars=True)
        return shards.stream_whole(tensors.items())

    @contextmanager
    def reference(self, runner: nn.Module) -> Iterator[nn.Module]:
        """The policy as the run started. `runner` is what makes the policy's own forward passes."""
        if self.adapter:
            with self.adapter.as_it_started():
                yield runner
        else:
            assert self.frozen_copy is not None, "no reference is loaded without a KL penalty"
            yield self.frozen_copy

    def recompute_activations(self) -> None:
        # transformers' own switch works only in train mode, which would turn dropout on.
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_checkpointed, layer.forward)

    def save(self, folder: Path, weights: NamedTensors) -> None:
        """Writes `weights()` as a folder that transformers (or peft) and vLLM load as it is."""
        if self.adapter:
            lora.write_adapter(self.adapter.settings, weights, folder)
        else:
            write_model(self.model, weights, folder)
        self.description.tokenizer.save_pretrained(folder)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def load_policy(description: ModelDescription, recipe: Recipe, ranks: Ranks) -> Policy:
    model, adapter = load_model(description, recipe, ranks)
    with shards.gathering_on_use(model):
        is_trpo = recipe.algorithm.loss.type == "trpo"
        scorer = twice_differentiable_scorer(model) if is_trpo else choose_scorer(model, ranks)
    frozen_copy: nn.Module | None = None
    if recipe.algorithm.kl.coef > 0 and not adapter:
        if ranks.sharding.stage < 3:
            frozen_copy = copy.deepcopy(scorer).requires_grad_(False)
        else:
            twin, _ = load_model(description, recipe, ranks)
            twin.set_attn_implementation(model.config._attn_implementation)
            frozen_copy = shards.frozen_engine(type(scorer)(twin.requires_grad_(False)), ranks, model.dtype)
    module = WithValues(scorer) if recipe.algorithm.advantage.type == "gae" else scorer
    return Policy(description, scorer, adapter, frozen_copy, module)


def load_model(description: ModelDescription, recipe: Recipe, ranks: Ranks) -> tuple[Any, lora.Adapter | None]:
    settings = lora.adapter_settings(description, recipe.model.lora) if recipe.model.lora else None
    adapter, dtype = None, compute_dtype(recipe.model, ranks.device)
    with _reading(description.base), shards.loading_sharded(ranks, dtype):
        model = _load_weights(description, dtype)
    with _reading(description.adapter or description.base):
        if settings:
            adapter = lora.Adapter(model, settings, description.adapter, recipe.run.seed)
        elif description.adapter:
            model = lora.merge_adapter(model, description.adapter)
    return model.to(ranks.device).eval(), adapter


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot load the weights of '{name}': {briefly(error)}\nFetch its files again, or correct model.name."
        ) from None


def _load_weights(description: ModelDescription, dtype: torch.dtype) -> Any:
    name = description.base
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"'{name}' has no weights for {missing[0]}. Set model.name to a whole causal language model.")
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # transformers loads inconsistent generation settings, but would refuse to save a checkpoint with them.
        model.generation_config = GenerationConfig(eos_token_id=sorted(description.stop_ids) or None)
    return model
