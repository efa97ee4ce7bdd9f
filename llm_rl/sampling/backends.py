"""Choosing and starting the sampler that a recipe asks for."""

import importlib.util
import logging
from typing import Literal

from llm_rl.config import Recipe, SamplingConfig
from llm_rl.errors import InputError, first_line
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.model import Policy
from llm_rl.ranks import Ranks
from llm_rl.sampling.colocated import VllmSampler, prepare_environment
from llm_rl.sampling.embedded import EmbeddedSampler
from llm_rl.sampling.protocol import Sampler

log = logging.getLogger(__name__)

Backend = Literal["vllm", "embedded"]


def choose_backend(config: SamplingConfig, model: ModelDescription, ranks: Ranks) -> Backend:
    if config.backend == "server":
        raise InputError("Separate vLLM servers are not supported yet. Set sampling.backend to vllm or embedded.")
    if config.backend == "embedded":
        return "embedded"
    obstacle = _obstacle_to_vllm(model, ranks)
    if obstacle is None:
        return "vllm"
    if config.backend == "vllm":
        raise InputError(f"{obstacle}. Install llm-rl's vllm extra on a GPU machine, or set sampling.backend=embedded.")
    log.info("%s, so the embedded sampler is used.", obstacle)
    return "embedded"


def start_sampler(backend: Backend, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> Sampler:
    if backend == "vllm":
        return VllmSampler(policy, recipe, ranks, longest_rollout)
    cache_bytes = int(recipe.sampling.memory_share * ranks.memory_bytes)
    return EmbeddedSampler(policy.scorer, policy.description.stop_ids, cache_bytes)


def _obstacle_to_vllm(model: ModelDescription, ranks: Ranks) -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    prepare_environment()
    try:
        from vllm.platforms import current_platform
    except (ImportError, RuntimeError) as error:
        return f"vLLM cannot be imported ({first_line(error)})"
    if current_platform.device_type != ranks.device.type:
        return f"This build of vLLM does not run on the device '{ranks.device.type}'"
    if ranks.device.type == "cpu" and model.has_experts:
        # It repacks expert weights only at the first load, so a reload garbles them; and its expert LoRA needs Triton.
        return "On a CPU, vLLM cannot take new weights for a mixture-of-experts model"
    return None
