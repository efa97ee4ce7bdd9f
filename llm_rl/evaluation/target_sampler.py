"""The sampler of an evaluation, into which each target's weights are loaded in turn."""

import gc
import math
from collections.abc import Sequence

import torch

from llm_rl.distributed.ranks import Ranks
from llm_rl.planning.run_plan import RunPlan
from llm_rl.policy.description import ModelDescription, compute_dtype
from llm_rl.policy.model import load_policy
from llm_rl.records import Group
from llm_rl.sampling.backends import choose_backend, start_sampler
from llm_rl.sampling.protocol import Request, Sampler

_SEQUENCES_AT_ONCE = {"cpu": 64, "cuda": 1024}
# vLLM starts a new sequence whenever one ends, and idles only at the end of a batch. Larger batches make that rarer.
_BATCH_FACTOR = {"vllm": 4, "embedded": 1}
_GPU_MEMORY_SHARE = {"vllm": 0.8, "embedded": 0.5}


class TargetSampler:
    """Samples from one model, or from any checkpoint of one run. It starts only when something must be sampled."""

    def __init__(self, plans: Sequence[RunPlan], ranks: Ranks, has_memory_share: bool) -> None:
        """`has_memory_share` says whether the caller set `sampling.memory_share` for this evaluation."""
        recipe = plans[0].recipe
        device = ranks.device
        self.backend = choose_backend(recipe, plans[0].model, ranks)
        self.dtype = str(compute_dtype(recipe.model, device)).removeprefix("torch.")
        samples = recipe.evaluation.samples
        at_once = math.ceil(_SEQUENCES_AT_ONCE[device.type] / samples) * ranks.size
        self.batch_size = _BATCH_FACTOR[self.backend] * at_once
        """How many prompts to pass to each call of `sample`."""
        sampling: dict[str, float] = {"prompts_per_step": at_once, "group_size": samples}
        if device.type == "cuda" and not (has_memory_share and recipe.sampling.memory_share):
            # A run's own share is smaller, because it had to leave room for training.
            sampling["memory_share"] = _GPU_MEMORY_SHARE[self.backend]
        model = recipe.model.model_copy(update={"dtype": self.dtype})
        self.recipe = recipe.model_copy(
            update={"model": model, "sampling": recipe.sampling.model_copy(update=sampling)}
        )
        self._ranks = ranks
        self._longest = max(plan.longest_rollout for plan in plans)
        self._sampler: Sampler | None = None
        self._loaded: ModelDescription | None = None

    def sample(self, model: ModelDescription, requests: list[Request]) -> list[Group]:
        """Returns a group of `model`'s replies for each request. Collective: call it on all ranks."""
        if model is not self._loaded:
            self._ranks.on_each(lambda: self._load(model))
        assert self._sampler is not None
        return self._ranks.divided(self._sampler.sample, requests)

    def close(self) -> None:
        """Frees the sampler's memory, which the next target's sampler needs."""
        if self._sampler:
            self._sampler.close()
        self._sampler = self._loaded = None
        gc.collect()
        torch.cuda.empty_cache()

    def _load(self, model: ModelDescription) -> None:
        # The embedded sampler decodes with the first model that it gets. Any other is only a source of weights.
        decodes = self.backend == "embedded" and self._sampler is None
        place = Ranks(self._ranks.device if decodes else torch.device("cpu"))
        with torch.no_grad():  # so that the start-up check skips its backward pass
            policy = load_policy(model, self.recipe, place)
        if self._sampler is None:
            self._sampler = start_sampler(self.backend, policy, self.recipe, self._ranks, self._longest)
        self._sampler.load_weights(policy.weights(self._sampler.takes_merged), 0)
        self._loaded = model
