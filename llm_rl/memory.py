"""Choosing memory settings that fit, and saying which to change when nothing does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from llm_rl.config import MemoryConfig, Recipe
from llm_rl.errors import OutOfMemory, TrainingError, briefly, is_out_of_memory
from llm_rl.footprint import GIB, Footprint
from llm_rl.job import Job
from llm_rl.learner.memory import fastest_budget
from llm_rl.ranks import Ranks
from llm_rl.recipe import load_recipe
from llm_rl.sharding import Sharding

log = logging.getLogger(__name__)

_SMALLEST_BUDGET = {"cpu": 256, "cuda": 2048}


def fitted(footprint: Footprint) -> Footprint:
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


def fitted_recipe(job: Job, backend: str, ranks: Ranks) -> Recipe:
    """All ranks must plan with one budget, so the smallest device decides."""
    ranks = replace(ranks, assumed_memory=min(ranks.gather(ranks.memory_bytes)))
    footprint = fitted(Footprint.of(job.recipe, job.model, backend, ranks, job.longest_rollout))
    if not footprint.fits:
        log.warning(
            "This run may need %.1f GiB on each rank. `llm-rl check` says what to change.", footprint.peak / GIB
        )
    return footprint.recipe


def remedies(footprint: Footprint) -> Iterator[tuple[str, Footprint]]:
    """Single changes that lower the estimate, those that leave the result alone first."""
    recipe, ranks, sampling = footprint.recipe, footprint.ranks, footprint.recipe.sampling
    before = fitted(footprint)
    changes: list[tuple[str, list[str], Ranks]] = [
        (change, [change], ranks)
        for change in (
            "memory.micro_batch_tokens=null",
            "memory.activation_checkpointing=null",
            f"sampling.memory_share={sampling.memory_share / 2:.2g}",
            f"sampling.memory_share={min(sampling.memory_share * 2, 0.8):.2g}",
            *[f"sampling.tensor_parallel={sampling.tensor_parallel * 2}"] * (ranks.on_this_machine > 1),
        )
    ]
    shardings = {"zero3": Sharding(3), "zero3-offload": Sharding(3, True, True)}
    for name, sharding in () if recipe.algorithm.loss.type == "trpo" else shardings.items():
        changes.append((f"--config_file launch/{name}.yaml", [], replace(ranks, sharding=sharding)))
    halved = f"sampling.max_new_tokens={max(sampling.max_new_tokens // 2, 1)}"
    no_reference = "algorithm.kl={coef: 0}" if recipe.algorithm.kl.target else "algorithm.kl.coef=0"
    changes += [(change, [change], ranks) for change in (no_reference, halved)]
    if not recipe.model.lora and not footprint.model.adapter:
        changes.append(("'model.lora={rank: 16}'", ["model.lora={rank: 16}"], ranks))
    for name, overrides, other_ranks in changes:
        other = load_recipe(recipe, overrides)
        longest = footprint.longest_rollout - sampling.max_new_tokens + other.sampling.max_new_tokens
        after = fitted(Footprint.of(other, footprint.model, footprint.backend, other_ranks, longest))
        if after.fits or (after.peak < 0.95 * before.peak and after.sampler_fits >= before.sampler_fits):
            yield name, after
    if footprint.backend != "server" and (after := fitted(replace(footprint, backend="server"))).peak < before.peak:
        yield "sampling.backend=server", after


@contextmanager
def explaining_out_of_memory(phase: str, recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, TrainingError) or not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"Out of memory in {phase} ({briefly(error)[:120]}).\n"
            f"{_what_to_lower(phase, recipe)} The same command with that change resumes the run."
        ) from None


def _what_to_lower(phase: str, recipe: Recipe) -> str:
    if phase == "sampling":
        return f"Set sampling.memory_share={recipe.sampling.memory_share / 2:.2g}."
    if phase in ("loading", "saving"):
        return "Lower sampling.memory_share, or launch with zero3.yaml; `llm-rl check` compares the choices."
    budget = f"Set memory.micro_batch_tokens={max((recipe.memory.micro_batch_tokens or 0) // 2, 1)}"
    if recipe.memory.activation_checkpointing:
        return f"{budget}; if one completion is longer than that, lower sampling.max_new_tokens."
    return f"{budget}, or memory.activation_checkpointing=true."
