"""Choosing and starting the sampler that a recipe asks for."""

import logging
from typing import Literal

from llm_rl.config import Recipe
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.model import Policy
from llm_rl.ranks import Ranks
from llm_rl.sampling.colocated import VllmSampler
from llm_rl.sampling.embedded import EmbeddedSampler
from llm_rl.sampling.protocol import Sampler
from llm_rl.sampling.vllm_engine import WAY_OUT, obstacle_to_vllm

log = logging.getLogger(__name__)

Backend = Literal["vllm", "embedded"]


def choose_backend(recipe: Recipe, model: ModelDescription, ranks: Ranks) -> Backend:
    config = recipe.sampling
    if config.backend == "server":
        raise InputError("Separate vLLM servers are not supported yet. Set sampling.backend to vllm or embedded.")
    if config.backend == "embedded":
        return "embedded"
    obstacle = obstacle_to_vllm(recipe.model, model, ranks)
    if obstacle is None:
        return "vllm"
    if config.backend == "vllm":
        raise InputError(f"{obstacle}. {WAY_OUT}")
    log.info("%s, so the embedded sampler is used.", obstacle)
    return "embedded"


def start_sampler(backend: Backend, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> Sampler:
    if backend == "vllm":
        return VllmSampler(policy, recipe, ranks, longest_rollout)
    cache_bytes = int(recipe.sampling.memory_share * ranks.memory_bytes)
    return EmbeddedSampler(policy.scorer, policy.description.stop_ids, cache_bytes)
