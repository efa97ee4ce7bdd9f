"""The memory estimate, as `llm-rl check` shows it."""

from collections.abc import Iterator

from llm_rl.errors import InputError
from llm_rl.planning.memory_estimate import GIB, MemoryEstimate
from llm_rl.planning.memory_settings import fitted, host_shortage, remedies, ways_to_more_cache

_SCARCE_CACHE = 0.25  # of the demand, which few steps reach: most completions end early


def show_memory(open_footprint: MemoryEstimate) -> Iterator[str]:
    footprint = fitted(open_footprint)
    memory, ranks = footprint.recipe.memory, footprint.ranks
    if footprint.is_fast:
        yield "\nThis model takes the fast path, if it passes the check at start-up."
    else:
        yield f"\nThis model takes the slower plain path: {footprint.plain_path_reason}."
    yield (
        f"\nMemory of each rank, in GiB, with memory.micro_batch_tokens={memory.micro_batch_tokens} and "
        f"memory.activation_checkpointing={str(memory.activation_checkpointing).lower()}:\n"
    )
    phases = {"": footprint.always(), " while sampling": footprint.sampling(), " in the update": footprint.update()}
    for phase, parts in phases.items():
        yield from (f"  {name + phase:<36}{size / GIB:8.2f}" for name, size in parts.items())
    yield f"  {'peak':<36}{footprint.peak / GIB:8.2f} of {ranks.memory_bytes / GIB:.1f}"
    if ranks.device.type == "cuda" and footprint.on_host():
        yield f"  {'offloaded to the host':<36}{footprint.on_host() / GIB:8.2f}"
        if not ranks.assumed_memory and (shortage := host_shortage(footprint)):
            yield f"\n{shortage}"
    if not footprint.fits:
        cause = "It will not fit" if footprint.sampler_fits else "vLLM will not fit in sampling.memory_share"
        changes = [
            f"\n  {change:<43} {after.least_peak / GIB:6.1f} GiB{', fits' if after.fits else ''}"
            for change, after in remedies(open_footprint)
        ]
        raise InputError(f"{cause}. " + (f"These help:{''.join(changes)}" if changes else "Use more or larger GPUs."))
    if footprint.backend != "server":
        yield from _show_cache(open_footprint)


def _show_cache(footprint: MemoryEstimate) -> Iterator[str]:
    share = f"{footprint.share:g} ({'as set' if footprint.recipe.sampling.memory_share else 'automatic'})"
    yield f"\nWith sampling.memory_share={share}, the sampler's cache holds {_supply(footprint)}."
    yield f"The demand is {footprint.sequences:,} sequences at once, of up to {footprint.longest_rollout:,} tokens."
    if footprint.cache_tokens < _SCARCE_CACHE * footprint.cache_demand:
        changes = [f"\n  {change:<43} {_supply(after)}" for change, after in ways_to_more_cache(footprint)]
        advice = f" These give it more:{''.join(changes)}" if changes else ""
        yield f"Long completions will wait for room in the cache, which slows sampling.{advice}"


def _supply(footprint: MemoryEstimate) -> str:
    return f"{footprint.cache_tokens:,} tokens for a demand of {footprint.cache_demand:,}"
