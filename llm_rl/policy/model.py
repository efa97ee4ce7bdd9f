"""The policy under training, with its frozen reference."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.policy import lora, shards
from llm_rl.policy.adapter_files import write_adapter
from llm_rl.policy.description import ModelDescription, compute_dtype
from llm_rl.policy.exact import ExactStart, has_lost_masters
from llm_rl.policy.loading import read_base, reading
from llm_rl.policy.saving import write_model, write_processors
from llm_rl.policy.scorers import Scorer, choose_scorer, twice_differentiable_scorer
from llm_rl.policy.tensor_files import NamedTensors
from llm_rl.policy.value_head import WithValues

log = logging.getLogger(__name__)


@dataclass
class Policy:
    """The model stays in eval mode throughout, so that dropout never runs."""

    description: ModelDescription
    scorer: Scorer
    adapter: lora.Adapter | None
    frozen_copy: nn.Module | None
    module: nn.Module
    """What an engine trains: the scorer, with a value head if there is one."""
    exact_start: ExactStart | None
    """For full tuning, until the learner has taken its masters from it."""

    @property
    def model(self) -> Any:
        return self.scorer.model

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        head = self.module.value_head.named_parameters("value_head") if isinstance(self.module, WithValues) else ()
        return self.trained_in_model() | dict(head)

    def trained_in_model(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def starting_masters(self) -> Iterator[tuple[str, Tensor]]:
        """The trained parameters in fp32, where loading has rounded them. Collective: take them all, on all ranks."""
        start, self.exact_start, description = self.exact_start, None, self.description
        is_frozen = self.adapter and not description.adapter  # a new adapter's base has no use for masters
        if not is_frozen and has_lost_masters(description):
            name = description.adapter or description.base
            log.warning("%s no longer has its fp32 masters, so this run starts from their bf16 rounding.", name)
        if self.model.dtype == torch.float32:
            return
        if self.adapter:
            while self.adapter.start:
                name, value = self.adapter.start.popitem()
                yield name, value.to(self.model.device)
        elif start and start.is_finer_than_bf16():
            yield from start.values_of(self.trained_in_model())

    def weights(self, merged: bool = False) -> Iterator[tuple[str, Tensor]]:
        """What a sampler needs to become this policy: the adapter, or every tensor, tied ones under each name.

        With `merged`, an adapter is added into copies of the base weights. Every rank must take them all.
        """
        if merged and self.adapter:
            return lora.merged_weights(self.model)
        tensors = self.trained_in_model() if self.adapter else self.model.state_dict(keep_vars=True)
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
        """Writes `Learner.weights_to_save()` as a folder that transformers (or peft) and vLLM load as it is."""
        if self.adapter:
            write_adapter(self.adapter.settings, weights, folder, self.adapter.untrained)
        else:
            write_model(self.model, weights, folder)
            write_processors(self.model, self.description, folder)
        self.description.tokenizer.save_pretrained(folder)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def load_policy(description: ModelDescription, recipe: Recipe, ranks: Ranks) -> Policy:
    start = None if recipe.model.lora else ExactStart(description, ranks)
    model, adapter = _load_model(description, recipe, ranks, start)
    with shards.gathering_on_use(model):
        is_trpo = recipe.algorithm.loss.type == "trpo"
        scorer = twice_differentiable_scorer(model) if is_trpo else choose_scorer(model, ranks)
    frozen_copy: nn.Module | None = None
    if recipe.algorithm.kl.coef > 0 and not adapter:
        if ranks.sharding.stage < 3:
            frozen_copy = copy.deepcopy(scorer).requires_grad_(False)
        else:
            twin, _ = _load_model(description, recipe, ranks, start)
            twin.set_attn_implementation(model.config._attn_implementation)
            frozen_copy = shards.frozen_engine(type(scorer)(twin.requires_grad_(False)), ranks, model.dtype)
    module = WithValues(scorer) if recipe.algorithm.advantage.type == "gae" else scorer
    return Policy(description, scorer, adapter, frozen_copy, module, start)


def _load_model(
    description: ModelDescription, recipe: Recipe, ranks: Ranks, start: ExactStart | None
) -> tuple[Any, lora.Adapter | None]:
    settings = lora.adapter_settings(description, recipe.model.lora) if recipe.model.lora else None
    adapter, dtype = None, compute_dtype(recipe.model, ranks.device)
    if start and not start.is_needed_to_load(dtype):
        start = None
    untied = start is not None and start.is_untied()
    if ranks.sharding.stage == 3:
        # A sharded load does not report tensors that have no place.
        ranks.on_main(lambda: read_base(description, dtype, device_map="meta") is None)
    with shards.loading_sharded(ranks, dtype):
        model = read_base(description, dtype, untied=untied)
    if start:
        start.copy_into(model)
    if settings:
        with reading(description.adapter or description.base):
            adapter = lora.Adapter(model, settings, description, recipe.run.seed)
    return model.to(ranks.device).eval(), adapter
