"""Choosing and starting the sampler that a recipe asks for."""

import logging
from dataclasses import replace
from typing import Literal

import torch

from llm_rl.config.schema import AlgorithmConfig, KlConfig, Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.distributed.sharding import Sharding
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.model import Policy, load_policy
from llm_rl.sampling.embedded.sampler import EmbeddedSampler
from llm_rl.sampling.protocol import Sampler
from llm_rl.sampling.stopping import StopRule
from llm_rl.sampling.vllm.sampler import VllmSampler
from llm_rl.sampling.vllm.settings import check_tensor_parallel
from llm_rl.sampling.vllm.startup import obstacle_to_vllm
from llm_rl.sampling.vllm.worker_extension import WAY_OUT

log = logging.getLogger(__name__)

Backend = Literal["vllm", "server", "embedded"]


def choose_backend(recipe: Recipe, model: ModelDescription, ranks: Ranks) -> Backend:
    """Returns the back end that `sampling.backend` stands for here. Raises `InputError` if it cannot run."""
    config = recipe.sampling
    if config.backend == "server" or (config.backend == "auto" and config.servers):
        if config.transfer == "nccl" and not recipe.model.lora and ranks.device.type != "cuda":
            raise InputError("sampling.transfer=nccl needs GPUs. Set it to files.")
        check_tensor_parallel(recipe, model)
        return "server"
    if config.backend == "embedded":
        return "embedded"
    if obstacle := obstacle_to_vllm(recipe.model, model, ranks):
        if config.backend == "vllm":
            raise InputError(f"{obstacle}. {WAY_OUT}")
        log.info("%s, so the embedded sampler is used.", obstacle)
        return "embedded"
    check_tensor_parallel(recipe, model, ranks.on_this_machine, "ranks on this machine")
    return "vllm"


def start_sampler(backend: Backend, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> Sampler:
    """Returns a sampler for sequences of up to `longest_rollout` tokens. Call `load_weights` before sampling."""
    if backend == "server":
        from llm_rl.sampling.servers.sampler import ServerSampler

        return ServerSampler(policy, recipe, ranks, longest_rollout)
    if backend == "vllm":
        return VllmSampler(policy, recipe, ranks, longest_rollout)
    if ranks.sharding.stage == 3 or recipe.algorithm.loss.type == "trpo":
        # The sampler gets its own copy of the model. Decoding through a sharded one would gather it for every token,
        # and TRPO's has no fast path.
        without_reference = recipe.model_copy(update={"algorithm": AlgorithmConfig(kl=KlConfig(coef=0))})
        with torch.no_grad():  # so the check at start-up skips its backward pass
            policy = load_policy(policy.description, without_reference, replace(ranks, sharding=Sharding()))
    stop_rule = StopRule(policy.description.stop_ids, policy.description.tokenizer)
    cache_bytes = int(recipe.sampling.share_or_default * ranks.memory_bytes)
    return EmbeddedSampler(policy.scorer, stop_rule, cache_bytes)
