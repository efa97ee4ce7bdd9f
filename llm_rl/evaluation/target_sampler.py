"""One sampler for a model, or for all checkpoints of a run. It starts only when something must be sampled."""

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
# vLLM refills itself until a batch's slowest sequences are left, so its batch is several times what it holds.
_FILLS = {"vllm": 4, "embedded": 1}
_GPU_MEMORY_SHARE = {"vllm": 0.8, "embedded": 0.5}


class Engine:
    def __init__(self, jobs: Sequence[RunPlan], ranks: Ranks, has_memory_share: bool) -> None:
        recipe, device = jobs[0].recipe, ranks.device
        self.backend = choose_backend(recipe, jobs[0].model, ranks)
        self.dtype = str(compute_dtype(recipe.model, device)).removeprefix("torch.")
        samples = recipe.evaluation.samples
        at_once = math.ceil(_SEQUENCES_AT_ONCE[device.type] / samples) * ranks.size
        self.prompts_a_batch = _FILLS[self.backend] * at_once
        sampling: dict[str, float] = {"prompts_per_step": at_once, "group_size": samples}
        if device.type == "cuda" and not (has_memory_share and recipe.sampling.memory_share):
            sampling["memory_share"] = _GPU_MEMORY_SHARE[self.backend]  # a run's own share left room for its learner
        model = recipe.model.model_copy(update={"dtype": self.dtype})
        self._recipe = recipe.model_copy(
            update={"model": model, "sampling": recipe.sampling.model_copy(update=sampling)}
        )
        self._ranks, self._longest = ranks, max(plan.longest_rollout for plan in jobs)
        self._sampler: Sampler | None = None
        self._loaded: ModelDescription | None = None

    def sample(self, model: ModelDescription, requests: list[Request]) -> list[Group]:
        if model is not self._loaded:
            self._ranks.on_each(lambda: self._load(model))
        assert self._sampler is not None
        return self._ranks.divided(self._sampler.sample, requests)

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()
        self._sampler = self._loaded = None
        gc.collect()  # the next engine needs this one's memory
        torch.cuda.empty_cache()

    def _load(self, model: ModelDescription) -> None:
        # Only the embedded sampler's own model needs room on a GPU.
        decodes = self.backend == "embedded" and self._sampler is None
        place = Ranks(self._ranks.device if decodes else torch.device("cpu"))
        with torch.no_grad():  # spares the start-up check its backward pass
            policy = load_policy(model, self._recipe, place)
        if self._sampler is None:
            self._sampler = start_sampler(self.backend, policy, self._recipe, self._ranks, self._longest)
        self._sampler.load_weights(policy.weights(self._sampler.takes_merged), 0)
        self._loaded = model
