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
_LARGEST_SHARE = 0.99  # a run that does not fit may ask for more than the device has
_SHARDINGS = {"zero3": Sharding(3), "zero3-offload": Sharding(3, True, True)}


def fitted(estimate: MemoryEstimate) -> MemoryEstimate:
    """Returns the estimate with unset `memory` settings filled in: the fastest that fit, or else the smallest."""
    recipe = estimate.recipe
    device = estimate.ranks.device.type
    given_budget = recipe.memory.micro_batch_tokens
    given_recompute = recipe.memory.activation_checkpointing
    budgets = [given_budget or fastest_budget(device, estimate.is_fast)]
    while not given_budget and budgets[-1] // 2 >= _SMALLEST_BUDGET[device]:
        budgets.append(budgets[-1] // 2)
    # Smaller micro-batches are tried first, because recomputing activations costs a whole extra forward pass.
    for recompute in [False, True] if given_recompute is None else [given_recompute]:
        for budget in budgets:
            memory = MemoryConfig(micro_batch_tokens=budget, activation_checkpointing=recompute)
            estimate = replace(estimate, recipe=recipe.model_copy(update={"memory": memory}))
            if estimate.update_fits:
                return estimate
    return estimate


def fitted_recipe(plan: RunPlan, backend: str, ranks: Ranks) -> Recipe:
    """Returns the recipe with `memory` and the sampler's share filled in. Collective: call it on all ranks.

    Call it before the weights load, because it measures how much of the GPU is already in use.
    """
    estimate = _on_smallest_device(plan, backend, ranks)
    if ranks.device.type == "cuda" and not ranks.assumed_memory:
        in_use = max(ranks.gather(gpu_bytes_in_use(ranks.device))) - RUNTIME_BYTES["cuda"]
        estimate = replace(estimate, already_in_use=max(in_use, 0))
        if shortage := host_shortage(estimate):
            log.warning("%s", shortage)
    estimate = _fitted_or_warning(estimate)
    if estimate.has_automatic_share:
        estimate = estimate.with_share(min(estimate.share, _LARGEST_SHARE))
    return estimate.recipe


def refitted_recipe(planned: Recipe, plan: RunPlan, backend: str, ranks: Ranks, policy: Policy) -> Recipe:
    """Returns `planned`, with `memory` fitted again if `policy` failed the fast path's start-up check.

    Collective: call it on all ranks.
    """
    if isinstance(policy.scorer, FastScorer):
        return planned
    estimate = _on_smallest_device(plan, backend, ranks)
    if not estimate.is_fast:
        return planned
    demoted = _fitted_or_warning(replace(estimate, plain_path_reason="it failed the start-up check"))
    return planned.model_copy(update={"memory": demoted.recipe.memory})


def _on_smallest_device(plan: RunPlan, backend: str, ranks: Ranks) -> MemoryEstimate:
    """Returns the estimate for the smallest of the ranks' devices, because all ranks must use the same settings."""
    ranks = replace(ranks, assumed_memory=min(ranks.gather(ranks.memory_bytes)))
    return MemoryEstimate.of(plan.recipe, plan.model, backend, ranks, plan.longest_rollout)


def _fitted_or_warning(estimate: MemoryEstimate) -> MemoryEstimate:
    estimate = fitted(estimate)
    if not estimate.fits:
        taken = estimate.already_in_use / GIB
        log.warning(
            "This run may need %.1f GiB on each rank%s. `llm-rl check` says what to change.",
            estimate.peak / GIB, f", counting {taken:.1f} that are already in use" if taken else "",
        )  # fmt: skip
    return estimate


def host_shortage(estimate: MemoryEstimate) -> str | None:
    """Returns a warning if the ranks would offload more than this machine's host memory holds."""
    needed, present = estimate.on_host() * estimate.ranks.on_this_machine, host_memory_bytes()
    if needed <= present:
        return None
    return (
        f"The ranks will keep {needed / GIB:.0f} GiB in this machine's {present / GIB:.0f} GiB of host memory, "
        "and Linux may kill them with no message. Use fewer offloads, or a machine with more memory."
    )


def remedies(estimate: MemoryEstimate) -> Iterator[tuple[str, MemoryEstimate]]:
    """Yields single changes that lower the estimate, each with its new estimate. Those that alter training are last."""
    before = fitted(estimate)
    for name, after in _single_changes(estimate):
        is_lower = after.least_peak < 0.95 * before.least_peak and after.sampler_fits >= before.sampler_fits
        if after.fits or is_lower:
            yield name, after


def ways_to_more_cache(estimate: MemoryEstimate) -> Iterator[tuple[str, MemoryEstimate]]:
    """Yields single changes that fit, do not alter training, and make the total cache over 1.5 times as large."""

    def total(each: MemoryEstimate) -> float:
        return each.cache_tokens / (each.recipe.sampling.tensor_parallel if each.backend == "vllm" else 1)

    for name, after in _single_changes(estimate, may_change_result=False):
        if after.fits and total(after) > 1.5 * total(estimate):
            yield name, after


def _single_changes(estimate: MemoryEstimate, may_change_result: bool = True) -> Iterator[tuple[str, MemoryEstimate]]:
    """Yields each change worth trying, as the user would type it, with its estimate."""
    recipe = estimate.recipe
    ranks = estimate.ranks
    sampling = estimate.recipe.sampling

    def changed(*overrides: str, sharding: Sharding = ranks.sharding) -> MemoryEstimate:
        other = load_recipe(recipe, overrides)
        other_ranks = replace(ranks, sharding=sharding)
        longest = estimate.longest_rollout - sampling.max_new_tokens + other.sampling.max_new_tokens
        return fitted(MemoryEstimate.of(other, estimate.model, estimate.backend, other_ranks, longest))

    given = [f"memory.{key}" for key, value in recipe.memory if value is not None]
    changes = [f"{key}=null" for key in given + ["sampling.memory_share"] * bool(sampling.memory_share)]
    if not estimate.has_automatic_share:
        changes.append(f"sampling.memory_share={estimate.share / 2:.2g}")
    wider = 2 * sampling.tensor_parallel
    heads = getattr(estimate.model.config.get_text_config(), "num_attention_heads", 0)
    if estimate.backend == "vllm" and ranks.on_this_machine % wider == heads % wider == 0:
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
    if not recipe.model.lora and not estimate.model.adapter:
        changes.append("model.lora={rank: 16}")
    yield from ((shlex.quote(change), changed(change)) for change in changes)
    if estimate.backend != "server":
        yield "sampling.backend=server", fitted(replace(estimate, backend="server"))
