"""Choosing memory settings that fit, and saying which to change when nothing does."""

import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace

from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import MemoryConfig, Recipe
from llm_rl.distributed.machine import gpu_bytes_in_use, host_memory_bytes
from llm_rl.distributed.ranks import Ranks
from llm_rl.distributed.sharding import Sharding, shipped_launch_config
from llm_rl.learner.token_budget import fastest_budget
from llm_rl.planning.memory_estimate import GIB, RUNTIME_BYTES, MemoryEstimate
from llm_rl.planning.run_plan import RunPlan
from llm_rl.policy.model import Policy
from llm_rl.policy.scorers import FastScorer

log = logging.getLogger(__name__)

_SMALLEST_BUDGET = {"cpu": 256, "cuda": 2048}
_LARGEST_SHARE = 0.99  # a plan that does not fit may ask for more than the device has
_SHARDINGS = {"zero3": Sharding(3), "zero3-offload": Sharding(3, True, True)}


def fitted(footprint: MemoryEstimate) -> MemoryEstimate:
    """Fills in what the recipe's `memory` leaves open: the fastest that fits, or else the smallest."""
    recipe, device = footprint.recipe, footprint.ranks.device.type
    given_budget, given_recompute = recipe.memory.micro_batch_tokens, recipe.memory.activation_checkpointing
    budgets = [given_budget or fastest_budget(device, footprint.is_fast)]
    while not given_budget and budgets[-1] // 2 >= _SMALLEST_BUDGET[device]:
        budgets.append(budgets[-1] // 2)
    # Recomputing activations costs a forward pass, which is more than smaller micro-batches do.
    for recompute in [False, True] if given_recompute is None else [given_recompute]:
        for budget in budgets:
            memory = MemoryConfig(micro_batch_tokens=budget, activation_checkpointing=recompute)
            footprint = replace(footprint, recipe=recipe.model_copy(update={"memory": memory}))
            if footprint.update_fits:
                return footprint
    return footprint


def fitted_recipe(plan: RunPlan, backend: str, ranks: Ranks) -> Recipe:
    """The recipe with `memory` and the sampler's share filled in. Collective: call it on all ranks, before loading."""
    footprint = _on_smallest_device(plan, backend, ranks)
    if ranks.device.type == "cuda" and not ranks.assumed_memory:
        in_use = max(ranks.gather(gpu_bytes_in_use(ranks.device))) - RUNTIME_BYTES["cuda"]
        footprint = replace(footprint, already_in_use=max(in_use, 0))
        if shortage := host_shortage(footprint):
            log.warning("%s", shortage)
    footprint = _fitted_or_warning(footprint)
    if footprint.has_automatic_share:
        footprint = footprint.with_share(min(footprint.share, _LARGEST_SHARE))
    return footprint.recipe


def refitted_recipe(planned: Recipe, plan: RunPlan, backend: str, ranks: Ranks, policy: Policy) -> Recipe:
    """`planned`, with a budget for the plain path if the start-up check sent `policy` there. Collective."""
    if isinstance(policy.scorer, FastScorer):
        return planned
    footprint = _on_smallest_device(plan, backend, ranks)
    if not footprint.is_fast:
        return planned
    demoted = _fitted_or_warning(replace(footprint, plain_path_reason="it failed the start-up check"))
    return planned.model_copy(update={"memory": demoted.recipe.memory})


def _on_smallest_device(plan: RunPlan, backend: str, ranks: Ranks) -> MemoryEstimate:
    """All ranks must plan with one budget, so the smallest device decides."""
    ranks = replace(ranks, assumed_memory=min(ranks.gather(ranks.memory_bytes)))
    return MemoryEstimate.of(plan.recipe, plan.model, backend, ranks, plan.longest_rollout)


def _fitted_or_warning(footprint: MemoryEstimate) -> MemoryEstimate:
    footprint = fitted(footprint)
    if not footprint.fits:
        taken = footprint.already_in_use / GIB
        log.warning(
            "This run may need %.1f GiB on each rank%s. `llm-rl check` says what to change.",
            footprint.peak / GIB, f", counting {taken:.1f} that are already in use" if taken else "",
        )  # fmt: skip
    return footprint


def host_shortage(footprint: MemoryEstimate) -> str | None:
    """A warning, if this machine has less memory than its GPUs' ranks move to it."""
    needed, present = footprint.on_host() * footprint.ranks.on_this_machine, host_memory_bytes()
    if needed <= present:
        return None
    return (
        f"The ranks will keep {needed / GIB:.0f} GiB in this machine's {present / GIB:.0f} GiB of host memory, "
        "and Linux may kill them with no message. Use fewer offloads, or a machine with more memory."
    )


def remedies(footprint: MemoryEstimate) -> Iterator[tuple[str, MemoryEstimate]]:
    """Single changes that lower the estimate, those that leave the result alone first."""
    before = fitted(footprint)
    for name, after in _single_changes(footprint):
        is_lower = after.least_peak < 0.95 * before.least_peak and after.sampler_fits >= before.sampler_fits
        if after.fits or is_lower:
            yield name, after


def ways_to_more_cache(footprint: MemoryEstimate) -> Iterator[tuple[str, MemoryEstimate]]:
    """Single changes that fit, leave the result alone, and give the cache of all ranks half as much again."""

    def total(plan: MemoryEstimate) -> float:
        return plan.cache_tokens / (plan.recipe.sampling.tensor_parallel if plan.backend == "vllm" else 1)

    for name, after in _single_changes(footprint, may_change_result=False):
        if after.fits and total(after) > 1.5 * total(footprint):
            yield name, after


def _single_changes(footprint: MemoryEstimate, may_change_result: bool = True) -> Iterator[tuple[str, MemoryEstimate]]:
    recipe, ranks, sampling = footprint.recipe, footprint.ranks, footprint.recipe.sampling

    def changed(*overrides: str, sharding: Sharding = ranks.sharding) -> MemoryEstimate:
        other, other_ranks = load_recipe(recipe, overrides), replace(ranks, sharding=sharding)
        longest = footprint.longest_rollout - sampling.max_new_tokens + other.sampling.max_new_tokens
        return fitted(MemoryEstimate.of(other, footprint.model, footprint.backend, other_ranks, longest))

    given = [f"memory.{key}" for key, value in recipe.memory if value is not None]
    changes = [f"{key}=null" for key in given + ["sampling.memory_share"] * bool(sampling.memory_share)]
    if not footprint.has_automatic_share:
        changes.append(f"sampling.memory_share={footprint.share / 2:.2g}")
    wider = 2 * sampling.tensor_parallel
    heads = getattr(footprint.model.config.get_text_config(), "num_attention_heads", 0)
    if footprint.backend == "vllm" and ranks.on_this_machine % wider == heads % wider == 0:
        changes.append(f"sampling.tensor_parallel={wider}")
    yield from ((change, changed(change)) for change in changes)
    for name, sharding in () if recipe.algorithm.loss.type == "trpo" else _SHARDINGS.items():
        yield f"--config_file {shlex.quote(str(shipped_launch_config(name)))}", changed(sharding=sharding)
    if not may_change_result:
        return
    changes = [
        "algorithm.kl={coef: 0}" if recipe.algorithm.kl.target else "algorithm.kl.coef=0",
        f"sampling.max_new_tokens={max(sampling.max_new_tokens // 2, 1)}",
    ]
    if not recipe.model.lora and not footprint.model.adapter:
        changes.append("model.lora={rank: 16}")
    yield from ((shlex.quote(change), changed(change)) for change in changes)
    if footprint.backend != "server":
        yield "sampling.backend=server", fitted(replace(footprint, backend="server"))
