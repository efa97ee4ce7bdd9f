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
from llm_rl.errors import InputError, briefly
from llm_rl.policy import lora
from llm_rl.policy.description import ModelDescription, compute_dtype
from llm_rl.policy.scorers import Scorer, choose_scorer
from llm_rl.ranks import Ranks


@dataclass
class Policy:
    """The model stays in eval mode throughout, so that dropout never runs."""

    description: ModelDescription
    scorer: Scorer
    adapter: lora.Adapter | None
    frozen_copy: Scorer | None

    @property
    def model(self) -> Any:
        return self.scorer.model

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """What a sampler needs to become this policy: the adapter, or every tensor, tied ones under each name."""
        tensors = self.trained_parameters() if self.adapter else self.model.state_dict()
        for name, tensor in tensors.items():
            yield name, tensor.detach()

    @contextmanager
    def reference(self) -> Iterator[Scorer]:
        """The policy as the run started."""
        if self.adapter:
            with self.adapter.as_it_started():
                yield self.scorer
        else:
            assert self.frozen_copy is not None, "no reference is loaded without a KL penalty"
            yield self.frozen_copy

    def recompute_activations(self) -> None:
        # transformers' own switch works only in train mode, which would turn dropout on.
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_checkpointed, layer.forward)

    def save(self, folder: Path) -> None:
        """Writes a folder that transformers (or peft) and vLLM load as it is."""
        if self.adapter:
            lora.write_adapter(self.adapter.settings, self.weights(), folder)
        else:
            self.model.save_pretrained(folder)
        self.description.tokenizer.save_pretrained(folder)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def load_policy(description: ModelDescription, recipe: Recipe, ranks: Ranks) -> Policy:
    settings = lora.adapter_settings(description, recipe.model.lora) if recipe.model.lora else None
    adapter = None
    with _reading(description.base):
        model = _load_weights(description, compute_dtype(recipe.model, ranks.device))
    with _reading(description.adapter or description.base):
        if settings:
            adapter = lora.Adapter(model, settings, description.adapter, recipe.run.seed)
        elif description.adapter:
            model = lora.merge_adapter(model, description.adapter)
    scorer = choose_scorer(model.to(ranks.device).eval(), ranks)
    needs_copy = recipe.algorithm.kl.coef > 0 and not adapter
    return Policy(description, scorer, adapter, copy.deepcopy(scorer).requires_grad_(False) if needs_copy else None)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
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
