"""Starting and stopping a vLLM engine that shares its process with the trainer."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from llm_rl.config.schema import ModelConfig, Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError, briefly
from llm_rl.policy.description import ModelDescription, compute_dtype
from llm_rl.policy.model import Policy
from llm_rl.sampling.vllm.environment import prepare_environment
from llm_rl.sampling.vllm.settings import concurrent_sequences, cpu_arguments, engine_arguments, gpu_arguments
from llm_rl.sampling.vllm.worker_extension import WAY_OUT


def obstacle_to_vllm(config: ModelConfig, model: ModelDescription, ranks: Ranks) -> str | None:
    """Returns why vLLM cannot sample for this run, or None if no reason is known before it starts."""
    # An estimate for another machine does not depend on what is installed on this one.
    obstacle = None if ranks.assumed_memory else _obstacle_in_installation(ranks.device.type)
    return obstacle or _obstacle_in_model(config, model, ranks)


def _obstacle_in_installation(device: str) -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed (it is llm-rl's vllm extra)"
    prepare_environment()
    try:
        from vllm.platforms import current_platform
    except (ImportError, RuntimeError) as error:
        return f"vLLM cannot be imported ({briefly(error)})"
    if current_platform.device_type != device:
        return f"This build of vLLM does not run on the device '{device}'"
    return None


def _obstacle_in_model(config: ModelConfig, model: ModelDescription, ranks: Ranks) -> str | None:
    device = ranks.device.type
    if model.config.get_text_config() is not model.config:
        return "vLLM would load a multimodal model's weights under other names than the trainer's"
    if device == "cpu" and model.has_experts:
        # It repacks expert weights only at the first load, so a reload garbles them; and its expert LoRA needs Triton.
        return "On a CPU, vLLM cannot take new weights for a mixture-of-experts model"
    if device == "cuda" and config.lora and compute_dtype(config, ranks.device) == torch.float32:
        return "On a GPU, vLLM cannot run LoRA in float32"
    return None


def needs_sleep(policy: Policy) -> bool:
    """Returns whether the engine must free its GPU for the policy's update.

    Sleep stays off otherwise, because vLLM lets a process have only one engine that can sleep.
    """
    return policy.model.device.type == "cuda"


def sleeping_bytes() -> int:
    """Returns the size of the memory pool that vLLM unmaps when it sleeps."""
    from vllm.device_allocator.cumem import CuMemAllocator

    return CuMemAllocator.get_instance().get_current_usage()


@contextmanager
def running_engine(policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> Iterator[Any]:
    """Yields a `vllm.LLM`, and shuts it down afterwards. Raises `InputError` if vLLM refuses to start."""
    prepare_environment()
    import vllm.distributed

    with _protecting_class(type(policy.model.base_model)):
        try:
            try:
                llm = vllm.LLM(**_arguments(vllm, policy, recipe, ranks, longest_rollout))
            except (ValueError, AssertionError, NotImplementedError) as error:  # how vLLM refuses a model or a setting
                raise InputError(
                    f"vLLM could not start: {briefly(error)}\n"
                    f"It had sampling.memory_share={recipe.sampling.share_or_default:g}. If that is too little, or "
                    f"more than is free, change it; `llm-rl check` shows what it needs. {WAY_OUT}"
                ) from error
            # Left in place, this would run vLLM's full clean-up whenever the engine happens to be collected.
            llm.llm_engine.engine_core._finalizer.detach()
            try:
                yield llm
            finally:
                if release_compiled_model := getattr(llm.llm_engine, "_finalizer", None):
                    release_compiled_model()
                llm.collective_rpc("shutdown")
        finally:
            # vLLM's full clean-up would also destroy the launcher's process group, which the caller may still need.
            if ranks.launched:
                vllm.distributed.destroy_model_parallel()
            else:
                vllm.distributed.cleanup_dist_env_and_memory()


@contextmanager
def _protecting_class(trunk_class: Any) -> Iterator[None]:
    """Keeps the trainer's model working while vLLM runs, and restores its class afterwards.

    vLLM runs some models through transformers, and then rewrites the model's class, which the trainer shares.
    """
    bases, attributes = trunk_class.__bases__, dict(vars(trunk_class))
    trunk_class.do_not_compile = True  # the rewritten __call__ reads this; vLLM's own instance overrides it
    try:
        yield
    finally:
        for name in vars(trunk_class).keys() - attributes.keys():
            delattr(trunk_class, name)
        if trunk_class.__bases__ != bases:
            trunk_class.__bases__, trunk_class.__init__ = bases, attributes["__init__"]


def _arguments(vllm: Any, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> dict[str, Any]:
    arguments = engine_arguments(recipe, policy.description, policy.model.dtype, longest_rollout)
    arguments["max_num_seqs"] = concurrent_sequences(recipe, ranks)
    if ranks.launched:
        arguments["distributed_executor_backend"] = "external_launcher"
    if ranks.device.type == "cuda":
        arguments["enable_sleep_mode"] = needs_sleep(policy)
        return arguments | gpu_arguments(recipe.sampling.share_or_default, vllm.EngineArgs)
    return arguments | cpu_arguments(recipe, policy.description, ranks, longest_rollout)
