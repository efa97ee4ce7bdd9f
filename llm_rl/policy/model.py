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
from llm_rl.policy.loading import read_base
from llm_rl.policy.saving import write_model, write_processors
from llm_rl.policy.scorers import Scorer, choose_scorer, twice_differentiable_scorer
from llm_rl.policy.tensor_files import NamedTensors, explaining_unreadable_weights
from llm_rl.policy.value_head import WithValues

log = logging.getLogger(__name__)


@dataclass
class Policy:
    """The model under training, and what is needed to score, sample from and save it.

    The model always stays in eval mode, so that dropout never runs.
    """

    description: ModelDescription
    scorer: Scorer
    adapter: lora.Adapter | None
    frozen_copy: nn.Module | None
    """The reference model. None without a KL penalty, and with LoRA, where the base model serves."""
    module: nn.Module
    """The module that an engine trains: the scorer, wrapped with a value head if there is a critic."""
    exact_start: ExactStart | None
    """The unrounded starting weights, for full tuning. `starting_masters` drops them to free their memory."""

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self.scorer.model

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Returns all parameters that the optimizer changes, by name, including a value head's."""
        head = self.module.value_head.named_parameters("value_head") if isinstance(self.module, WithValues) else ()
        return self.trained_in_model() | dict(head)

    def trained_in_model(self) -> dict[str, nn.Parameter]:
        """Returns the trained parameters of the transformers model alone, by name."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def starting_masters(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the fp32 starting value of each trained parameter that loading has rounded. Call it only once.

        Collective: iterate to the end on all ranks.
        """
        start, self.exact_start = self.exact_start, None
        description = self.description
        is_new_adapter = self.adapter and not description.adapter  # its base is frozen, so it needs no masters
        if not is_new_adapter and has_lost_masters(description):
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
        """Yields the tensors that a sampler needs to match this policy.

        With LoRA these are the adapter's or, with `merged`, copies of the base weights with the adapter added in.
        Otherwise they are all of the model's, with a tied tensor under each of its names. Collective: iterate to the
        end on all ranks.
        """
        if merged and self.adapter:
            return lora.merged_weights(self.model)
        tensors = self.trained_in_model() if self.adapter else self.model.state_dict(keep_vars=True)
        return shards.stream_whole(tensors.items())

    @contextmanager
    def reference(self, own_module: nn.Module) -> Iterator[nn.Module]:
        """Gives a module that scores tokens as the policy did at the start of the run.

        `own_module` is the module that runs the policy. With LoRA it is the reference too, until the block ends.
        """
        if self.adapter:
            with self.adapter.as_it_started():
                yield own_module
        else:
            assert self.frozen_copy is not None, "no reference is loaded without a KL penalty"
            yield self.frozen_copy

    def recompute_activations(self) -> None:
        """Turns on activation checkpointing for every decoder layer."""
        # transformers' own switch works only in train mode, which would turn dropout on.
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_checkpointed, layer.forward)

    def save(self, folder: Path, weights: NamedTensors) -> None:
        """Writes the output of `Learner.weights_to_save` as a folder that transformers or peft, and vLLM, can load."""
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
    """Returns the policy on this rank's device, with the reference and critic that the recipe needs.

    Collective: call it on all ranks.
    """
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
    dtype = compute_dtype(recipe.model, ranks.device)
    if start and not start.is_needed_to_load(dtype):
        start = None
    untied = start is not None and start.is_untied()
    if ranks.sharding.stage == 3:
        # A sharded load does not report tensors that the model has no place for, so a load without weights checks that.
        ranks.on_main(lambda: read_base(description, dtype, device_map="meta") is None)
    with shards.loading_sharded(ranks, dtype):
        model = read_base(description, dtype, untied=untied)
    if start:
        start.copy_into(model)
    adapter = None
    if settings:
        with explaining_unreadable_weights(description.adapter or description.base):
            adapter = lora.Adapter(model, settings, description, recipe.run.seed)
    return model.to(ranks.device).eval(), adapter
