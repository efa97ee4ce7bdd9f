"""The memory that one rank will need, from the model's config alone. benchmarks/footprint.py measures its error."""

import math
from dataclasses import dataclass
from typing import Any

import peft
import torch

from llm_rl.config import Recipe
from llm_rl.policy.description import ModelDescription, cache_bytes_per_token, compute_dtype
from llm_rl.policy.lora import adapter_settings
from llm_rl.policy.scorers import FAST_ARCHITECTURES
from llm_rl.policy.short_attention import MAX_KEYS
from llm_rl.ranks import Ranks
from llm_rl.sampling.prepacked import can_prepack
from llm_rl.sampling.vllm_settings import cpu_cache_bytes
from llm_rl.sharding import BUCKET_ELEMENTS

GIB = 2**30

_USABLE_SHARE = 0.9  # the rest is for the allocator's gaps and the estimate's error
_RUNTIME_BYTES = {"cpu": 0.6 * GIB, "cuda": 1.0 * GIB}
_CPU_GAPS = 1.4  # malloc leaves gaps between activations
_VLLM_WORKSPACE_BYTES = {"cpu": 0.6 * GIB, "cuda": 2.0 * GIB}

Parts = dict[str, float]


@dataclass(frozen=True)
class Footprint:
    """Parts are in bytes on the rank's device. The recipe's `memory` must be filled in before they are read."""

    recipe: Recipe
    model: ModelDescription
    backend: str
    ranks: Ranks
    longest_rollout: int
    parameters: int
    trained: int
    largest_tensor: int

    @classmethod
    def of(cls, recipe: Recipe, model: ModelDescription, backend: str, ranks: Ranks, longest: int) -> "Footprint":
        skeleton = model.skeleton()
        if recipe.model.lora:
            with torch.device("meta"):
                peft.get_peft_model(skeleton, adapter_settings(model, recipe.model.lora))
        sizes = [parameter.numel() for parameter in skeleton.parameters()]
        trained = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.requires_grad)
        return cls(recipe, model, backend, ranks, longest, sum(sizes), trained, max(sizes))

    @property
    def is_fast(self) -> bool:
        return self.model.config.model_type in FAST_ARCHITECTURES and not self._is_trpo

    @property
    def peak(self) -> float:
        return sum(self.always().values()) + max(sum(self.sampling().values()), sum(self.update().values()))

    @property
    def usable(self) -> float:
        return _USABLE_SHARE * self.ranks.memory_bytes

    @property
    def fits(self) -> bool:
        return self.peak <= self.usable and self.sampler_fits

    @property
    def update_fits(self) -> bool:
        return sum(self.always().values()) + sum(self.update().values()) <= self.usable

    @property
    def sampler_fits(self) -> bool:
        """On a GPU, vLLM's share must hold its weights and at least one whole sequence."""
        if self.backend != "vllm" or not self._on_gpu:
            return True
        least = (self._weights + self.longest_rollout * self._cache_per_token) / self.recipe.sampling.tensor_parallel
        return least + _VLLM_WORKSPACE_BYTES["cuda"] <= self._sampler_share

    def always(self) -> Parts:
        weights, state = self._resident()
        sharding, parts = self.ranks.sharding, {"runtime": _RUNTIME_BYTES[self.ranks.device.type]}
        parts |= {} if sharding.offload_parameters and self._on_gpu else weights
        parts |= {} if sharding.offload_optimizer and self._on_gpu else state
        if self.backend == "embedded" and (sharding.stage == 3 or self._is_trpo):
            parts["sampler's weights"] = self._weights
        if self.backend == "vllm" and not self._on_gpu:  # it cannot sleep there
            size = self.recipe.sampling.tensor_parallel
            parts["sampler's weights"] = self._weights / size + _VLLM_WORKSPACE_BYTES["cpu"]
            parts["cache"] = cpu_cache_bytes(self.recipe, self.model, self.ranks, self.longest_rollout)
        return parts

    def on_host(self) -> float:
        weights, state = self._resident()
        sharding = self.ranks.sharding
        return sharding.offload_parameters * sum(weights.values()) + sharding.offload_optimizer * sum(state.values())

    def sampling(self) -> Parts:
        config = self.recipe.sampling
        if self.backend == "vllm" and self._on_gpu:
            weights = self._weights / config.tensor_parallel
            return {"sampler's weights": weights, "cache": max(self._sampler_share - weights, 0)}
        if self.backend != "embedded":
            return {}
        rows = min(math.ceil(config.prompts_per_step / self.ranks.size) * config.group_size, 512)
        cache = min(rows * self.longest_rollout * self._cache_per_token, self._sampler_share)
        parts = {"cache": cache + 20 * rows * self._text.vocab_size}
        return parts | ({"reordered weights": self._weights} if can_prepack(self.ranks.device, self._dtype) else {})

    def update(self) -> Parts:
        stage, size = self.ranks.sharding.stage, self._dtype.itemsize
        # A tied embedding gets a gradient from each of its two uses, unless both are added in place.
        in_place = self.is_fast and stage == 0 and not self._on_gpu
        gradients = 0.0 if self.recipe.model.lora or in_place else 2.0 * size * self.largest_tensor
        parts = {}
        if stage == 0:
            gradients += 4 * self.trained
        elif stage == 1:
            gradients += size * self.trained
        if stage:
            gradients += 3 * 4 * min(self.trained, BUCKET_ELEMENTS)
        if stage == 3:
            parts["gathered weights"] = size * (self.largest_tensor + 2 * self.parameters / self._layers)
        if self._is_trpo:  # nine vectors in the search for a step, and a backward pass that is differentiated again
            return {"gradients": 9 * 4 * self.trained, "activations": 3 * self._activations()}
        return parts | {"gradients": gradients, "activations": self._activations() + self._stem()}

    def _stem(self) -> float:
        """The keys and values of what all prompts begin with, and their gradients. At most, that is a whole prompt."""
        tokens = max(self.longest_rollout - self.recipe.sampling.max_new_tokens, 0) * self.is_fast
        return 2 * tokens * cache_bytes_per_token(self.model.config, torch.float32)

    def _resident(self) -> tuple[Parts, Parts]:
        """What parameter offload and optimizer offload would each move."""
        stage, count = self.ranks.sharding.stage, self.ranks.size
        weights = {"weights": self._weights / (count if stage == 3 else 1)}
        if self.recipe.algorithm.kl.coef and not self.recipe.model.lora:
            weights["reference"] = weights["weights"]
        # Two moments and the master weights, which plain torch in fp32 does not copy. ZeRO keeps gradients too.
        per_parameter = 8 if stage == 0 and self._dtype == torch.float32 else 12
        gradients = 4 * self.trained / (count if stage > 1 else 1) if stage else 0
        return weights, {"optimizer": per_parameter * self.trained / count + gradients}

    def _activations(self) -> float:
        text, memory, sampling = self._text, self.recipe.memory, self.recipe.sampling
        inner = getattr(text, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * text.hidden_size
        if self.model.has_experts:
            inner = getattr(text, "moe_intermediate_size", inner) * getattr(text, "num_experts_per_tok", 1)
        # Counted from the tensors that autograd saves.
        is_fused = self.is_fast and getattr(text, "hidden_act", None) == "silu" and not self.model.has_experts
        keeps_product = bool(self.recipe.model.lora) or self.ranks.sharding.stage == 3
        widths = (2 + keeps_product) * inner + 7 * text.hidden_size
        widths = widths if is_fused else 4 * inner + 22 * text.hidden_size
        if not self._on_gpu and self.longest_rollout <= MAX_KEYS:
            widths += getattr(text, "num_attention_heads", 0) * self.longest_rollout
        per_layer = widths * self._dtype.itemsize
        kept = text.hidden_size * self._dtype.itemsize if memory.activation_checkpointing else per_layer
        per_token = self._layers * kept + 2 * per_layer + (0 if self.is_fast else 4 * 3 * text.vocab_size)
        own = min(sampling.max_new_tokens, self.longest_rollout) if self.is_fast else self.longest_rollout
        group_tokens = self.longest_rollout + (sampling.group_size - 1) * own
        step_tokens = sampling.prompts_per_step * group_tokens / self.ranks.size / self.recipe.algorithm.minibatches
        tokens = max(min(memory.micro_batch_tokens or 0, step_tokens), self.longest_rollout)
        return tokens * per_token * (1 if self._on_gpu else _CPU_GAPS)

    @property
    def _is_trpo(self) -> bool:
        return self.recipe.algorithm.loss.type == "trpo"

    @property
    def _on_gpu(self) -> bool:
        return self.ranks.device.type == "cuda"

    @property
    def _dtype(self) -> torch.dtype:
        return compute_dtype(self.recipe.model, self.ranks.device)

    @property
    def _text(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def _layers(self) -> int:
        return self._text.num_hidden_layers

    @property
    def _weights(self) -> float:
        return self.parameters * self._dtype.itemsize

    @property
    def _cache_per_token(self) -> int:
        return cache_bytes_per_token(self.model.config, self._dtype)

    @property
    def _sampler_share(self) -> float:
        return self.recipe.sampling.memory_share * self.ranks.memory_bytes
