"""The memory estimate, as `llm-rl check` shows it."""

from collections.abc import Iterator

from llm_rl.errors import InputError
from llm_rl.planning.memory_estimate import GIB, MemoryEstimate
from llm_rl.planning.memory_settings import fitted, host_shortage, remedies, ways_to_more_cache

_SCARCE_CACHE = 0.25  # as a share of the demand, which few steps reach because most completions end early


def show_memory(unfitted: MemoryEstimate) -> Iterator[str]:
    """Yields the lines of the report. Raises InputError, naming the changes that help, if the run will not fit."""
    estimate = fitted(unfitted)
    memory = estimate.recipe.memory
    ranks = estimate.ranks
    if estimate.is_fast:
        yield "\nThis model takes the fast path, if it passes the check at start-up."
    else:
        yield f"\nThis model takes the slower plain path: {estimate.plain_path_reason}."
    yield (
        f"\nMemory of each rank, in GiB, with memory.micro_batch_tokens={memory.micro_batch_tokens} and "
        f"memory.activation_checkpointing={str(memory.activation_checkpointing).lower()}:\n"
    )
    phases = {"": estimate.always(), " while sampling": estimate.sampling(), " in the update": estimate.update()}
    for phase, parts in phases.items():
        yield from (f"  {name + phase:<36}{size / GIB:8.2f}" for name, size in parts.items())
    yield f"  {'peak':<36}{estimate.peak / GIB:8.2f} of {ranks.memory_bytes / GIB:.1f}"
    if ranks.device.type == "cuda" and estimate.on_host():
        yield f"  {'offloaded to the host':<36}{estimate.on_host() / GIB:8.2f}"
        if not ranks.assumed_memory and (shortage := host_shortage(estimate)):
            yield f"\n{shortage}"
    if not estimate.fits:
        cause = "It will not fit" if estimate.sampler_fits else "vLLM will not fit in sampling.memory_share"
        changes = [
            f"\n  {change:<43} {after.least_peak / GIB:6.1f} GiB{', fits' if after.fits else ''}"
            for change, after in remedies(unfitted)
        ]
        raise InputError(f"{cause}. " + (f"These help:{''.join(changes)}" if changes else "Use more or larger GPUs."))
    if estimate.backend != "server":
        yield from _show_cache(unfitted)


def _show_cache(estimate: MemoryEstimate) -> Iterator[str]:
    share = f"{estimate.share:g} ({'as set' if estimate.recipe.sampling.memory_share else 'automatic'})"
    yield f"\nWith sampling.memory_share={share}, the sampler's cache holds {_supply(estimate)}."
    yield f"The demand is {estimate.sequences:,} sequences at once, of up to {estimate.longest_rollout:,} tokens."
    if estimate.cache_tokens < _SCARCE_CACHE * estimate.cache_demand:
        changes = [f"\n  {change:<43} {_supply(after)}" for change, after in ways_to_more_cache(estimate)]
        advice = f" These give it more:{''.join(changes)}" if changes else ""
        yield f"Long completions will wait for room in the cache, which slows sampling.{advice}"


def _supply(estimate: MemoryEstimate) -> str:
    return f"{estimate.cache_tokens:,} tokens for a demand of {estimate.cache_demand:,}"
