"""Estimating one rank's memory, from the model's config alone. benchmarks/memory.py measures the error."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import peft
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from llm_rl.config.schema import DEFAULT_MEMORY_SHARE, Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.distributed.sharding import BUCKET_ELEMENTS
from llm_rl.policy.description import ModelDescription, cache_bytes_per_token, compute_dtype
from llm_rl.policy.lora import adapter_settings
from llm_rl.policy.ops.short_attention import MAX_KEYS
from llm_rl.policy.scorers import obstacle_to_fast_path
from llm_rl.sampling.embedded.prepacked import can_prepack
from llm_rl.sampling.embedded.sampler import MAX_ROWS
from llm_rl.sampling.vllm.settings import concurrent_sequences, cpu_cache_bytes, step_sequences

GIB = 2**30
RUNTIME_BYTES = {"cpu": 0.6 * GIB, "cuda": 1.0 * GIB}

_USABLE_SHARE = 0.9  # the rest is for fragmentation and the estimate's error
_CPU_GAPS = 1.4  # malloc leaves gaps between activations
_SAMPLER_WORKSPACE_BYTES = {"cpu": 0.6 * GIB, "cuda": 2.0 * GIB}
_SPARE_BYTES = 6 * GIB  # vLLM's workspace comes out of its share, and for a large batch it exceeds our estimate

Parts = dict[str, float]
"""Bytes on the rank's device, by description."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that one rank needs: `always()`, plus the larger of `sampling()` and `update()`.

    Pass it through `memory_settings.fitted` first, which fills in the recipe's `memory` settings.
    """

    recipe: Recipe
    model: ModelDescription
    backend: str
    ranks: Ranks
    longest_rollout: int
    parameters: int
    trained: int
    largest_tensor: int
    plain_path_reason: str | None
    """Why the model does not take the fast path, if it does not."""
    already_in_use: float = 0
    """The bytes of the GPU that are taken when the run starts."""

    @classmethod
    def of(cls, recipe: Recipe, model: ModelDescription, backend: str, ranks: Ranks, longest: int) -> "MemoryEstimate":
        """Counts the model's parameters without loading them. `longest` is the most tokens of a prompt and reply."""
        skeleton = model.skeleton()
        if recipe.model.lora:
            with torch.device("meta"):
                peft.get_peft_model(skeleton, adapter_settings(model, recipe.model.lora))
        sizes = [parameter.numel() for parameter in skeleton.parameters()]
        trained = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.requires_grad)
        is_trpo = recipe.algorithm.loss.type == "trpo"
        reason = "trpo needs second derivatives" if is_trpo else obstacle_to_fast_path(skeleton)
        return cls(recipe, model, backend, ranks, longest, sum(sizes), trained, max(sizes), reason)

    @property
    def is_fast(self) -> bool:
        """Whether the model takes the fast path in the update."""
        return self.plain_path_reason is None

    @property
    def peak(self) -> float:
        """The most bytes that the rank holds at once."""
        return sum(self.always().values()) + max(sum(self.sampling().values()), sum(self.update().values()))

    @property
    def least_peak(self) -> float:
        """The peak with the smallest workable cache. An automatic share takes more only if there is room."""
        if not self.has_automatic_share:
            return self.peak
        return self.with_share(self._least_share).peak

    @property
    def usable(self) -> float:
        """The bytes of the device that an estimate may fill."""
        return _USABLE_SHARE * self.ranks.memory_bytes

    @property
    def fits(self) -> bool:
        """Whether the peak fits on the device, and the sampler fits in its share."""
        return self.peak <= self.usable and self.sampler_fits

    @property
    def update_fits(self) -> bool:
        """Whether the update fits on the device, whatever sampling needs."""
        return sum(self.always().values()) + sum(self.update().values()) <= self.usable

    @property
    def sampler_fits(self) -> bool:
        """Whether vLLM's share of a GPU holds its weights and one whole sequence. True for other samplers."""
        return not self._vllm_on_gpu or self.cache_tokens >= self.longest_rollout

    @property
    def has_automatic_share(self) -> bool:
        return self.recipe.sampling.memory_share is None and self._on_gpu and self.backend != "server"

    @property
    def share(self) -> float:
        """The sampler's share of the device. An automatic share is the free memory, up to what a step can use."""
        if not self.has_automatic_share:
            return self.recipe.sampling.share_or_default
        memory = self.ranks.memory_bytes
        outside_share = 0 if self._vllm_on_gpu else self._embedded_workspace
        free = (self.usable - sum(self.always().values()) - outside_share) / memory
        # Beyond this, memory is better left to reward functions that load models of their own.
        useful = max((self._share_holding(self.cache_demand) + _SPARE_BYTES) / memory, DEFAULT_MEMORY_SHARE)
        return max(math.floor(100 * min(free, useful)) / 100, self._least_share)

    def with_share(self, share: float) -> "MemoryEstimate":
        """Returns the estimate with `sampling.memory_share` set to `share`."""
        sampling = self.recipe.sampling.model_copy(update={"memory_share": share})
        return replace(self, recipe=self.recipe.model_copy(update={"sampling": sampling}))

    @property
    def sequences(self) -> int:
        """How many sequences the rank's own sampler decodes at once, if its cache holds them."""
        config = self.recipe.sampling
        if self.backend == "vllm":
            return min(step_sequences(self.recipe, self.ranks), concurrent_sequences(self.recipe, self.ranks))
        return min(math.ceil(config.prompts_per_step / self.ranks.size) * config.group_size, MAX_ROWS)

    @property
    def cache_demand(self) -> int:
        """The tokens to cache if all those sequences reach full length. vLLM stores a group's prompt once."""
        if self.backend != "vllm":
            return self.sequences * self.longest_rollout
        config = self.recipe.sampling
        own = min(config.max_new_tokens, self.longest_rollout)
        return self.sequences * own + math.ceil(self.sequences / config.group_size) * (self.longest_rollout - own)

    @property
    def cache_tokens(self) -> int:
        """How many tokens fit in the cache of the rank's own sampler."""
        size = self.share * self.ranks.memory_bytes - self._share_holding(0)
        if self.backend == "vllm" and not self._on_gpu:
            size = cpu_cache_bytes(self.recipe, self.model, self.ranks, self.longest_rollout)
        return max(int(size / self._cache_per_token), 0)

    def always(self) -> Parts:
        """Returns the parts that stay allocated for the whole run."""
        weights, state = self._resident()
        sharding = self.ranks.sharding
        parts = {"runtime": RUNTIME_BYTES[self.ranks.device.type]}
        parts |= {} if sharding.offload_parameters and self._on_gpu else weights
        parts |= {} if sharding.offload_optimizer and self._on_gpu else state
        if self.backend == "embedded" and (sharding.stage == 3 or self._is_trpo):
            parts["sampler's weights"] = self._weights
        if self.backend == "vllm" and not self._on_gpu:  # it cannot sleep there
            parts["sampler's weights"] = self._vllm_weights + _SAMPLER_WORKSPACE_BYTES["cpu"]
            parts["cache"] = cpu_cache_bytes(self.recipe, self.model, self.ranks, self.longest_rollout)
        if names := [reward.name for reward in self.recipe.rewards if reward.type == "model"]:
            parts["reward models"] = sum(_reward_model_bytes(name, self._on_gpu) for name in names)
        return parts | ({"already in use": self.already_in_use} if self.already_in_use else {})

    def on_host(self) -> float:
        """Returns the bytes that a rank on a GPU keeps in host memory."""
        weights, state = self._resident()
        sharding = self.ranks.sharding
        size = sharding.offload_parameters * sum(weights.values()) + sharding.offload_optimizer * sum(state.values())
        # Under LoRA, a sleeping vLLM moves its base weights there.
        return size + (self._vllm_weights if self._vllm_on_gpu and self.recipe.model.lora else 0)

    def sampling(self) -> Parts:
        """Returns the parts that are allocated only while sampling."""
        if self._vllm_on_gpu:
            return {
                "sampler's weights": self._vllm_weights,
                "workspace": _SAMPLER_WORKSPACE_BYTES["cuda"],
                "cache": self.cache_tokens * self._cache_per_token,
            }
        if self.backend != "embedded":
            return {}
        tokens = min(self.cache_demand, self.cache_tokens)
        parts = {"workspace": self._embedded_workspace, "cache": tokens * self._cache_per_token}
        return parts | ({"reordered weights": self._weights} if can_prepack(self.ranks.device, self._dtype) else {})

    def update(self) -> Parts:
        """Returns the parts that are allocated only during the update."""
        stage = self.ranks.sharding.stage
        size = self._dtype.itemsize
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
        if self._is_trpo:  # it holds nine parameter-sized vectors, and differentiates its backward pass again
            return {"gradients": 9 * 4 * self.trained, "activations": 3 * self._activations()}
        return parts | {"gradients": gradients, "activations": self._activations() + self._shared_prefix()}

    def _share_holding(self, tokens: int) -> float:
        """Returns the bytes of a share that caches `tokens`. On a GPU, vLLM's also holds weights and workspace."""
        besides = self._vllm_weights + _SAMPLER_WORKSPACE_BYTES["cuda"] if self._vllm_on_gpu else 0
        return besides + tokens * self._cache_per_token

    @property
    def _least_share(self) -> float:
        """The smallest share that holds one whole sequence, rounded up to a whole percent."""
        return math.ceil(100 * self._share_holding(self.longest_rollout) / self.ranks.memory_bytes) / 100

    @property
    def _embedded_workspace(self) -> float:
        """The bytes of five fp32 tables of logits and, on a GPU, of the activations of a pass over the prompts."""
        return 20 * self.sequences * self._text.vocab_size + self._on_gpu * _SAMPLER_WORKSPACE_BYTES["cuda"]

    def _shared_prefix(self) -> float:
        """Returns the bytes of the shared prefix's keys and values, and of their gradients.

        It assumes the longest case, in which the prefix is a whole prompt.
        """
        tokens = max(self.longest_rollout - self.recipe.sampling.max_new_tokens, 0) * self.is_fast
        return 2 * tokens * cache_bytes_per_token(self.model.config, torch.float32)

    def _resident(self) -> tuple[Parts, Parts]:
        """Returns the parts that parameter offload would move, and those that optimizer offload would."""
        stage = self.ranks.sharding.stage
        count = self.ranks.size
        weights = {"weights": self._weights / (count if stage == 3 else 1)}
        if self.recipe.algorithm.kl.coef and not self.recipe.model.lora:
            weights["reference"] = weights["weights"]
        # Adam's two moments, plus master weights unless plain torch trains in fp32. ZeRO also keeps gradients.
        per_parameter = 8 if stage == 0 and self._dtype == torch.float32 else 12
        gradients = 4 * self.trained / (count if stage > 1 else 1) if stage else 0
        return weights, {"optimizer": per_parameter * self.trained / count + gradients}

    def _activations(self) -> float:
        text = self._text
        memory = self.recipe.memory
        sampling = self.recipe.sampling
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
    def _vllm_on_gpu(self) -> bool:
        return self.backend == "vllm" and self._on_gpu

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
    def _vllm_weights(self) -> float:
        return self._weights / self.recipe.sampling.tensor_parallel

    @property
    def _cache_per_token(self) -> float:
        """The bytes that one cached token takes on this rank.

        A vLLM engine's ranks divide the key heads, and repeat them if there are too few.
        """
        ranks = self.recipe.sampling.tensor_parallel if self.backend == "vllm" else 1
        heads = getattr(self._text, "num_key_value_heads", None) or ranks
        return cache_bytes_per_token(self.model.config, self._dtype) / min(ranks, heads)


@cache
def _reward_model_bytes(name: str, on_gpu: bool) -> int:
    """Returns the size of a reward model's weights.

    The model loads at its first call, when the sampler has taken its share, and then stays in memory.
    """
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            parameters = AutoModelForSequenceClassification.from_config(config).num_parameters()
    except (OSError, ValueError):  # building the reward reports this, with the fix
        return 0
    return parameters * (config.dtype if on_gpu and config.dtype else torch.float32).itemsize
