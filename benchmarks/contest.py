"""Finds TRL's fastest settings, and times its updates in turn with llm-rl's."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.isolation import Isolate
from benchmarks.sides import Batch, Timing, time_ours, time_trl
from llm_rl.config.schema import Recipe


@dataclass(frozen=True)
class Settings:
    """The settings of TRL that are swept: the dtype of its weights, and the completions in a micro-batch."""

    weights: str
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.weights} weights, micro-batches of {self.micro_batch}"


Sweep = dict[Settings, Timing | None]


def try_trl(isolate: Isolate, recipe: Recipe, batch: Batch, settings: Settings) -> Timing | None:
    """Returns the timing of one TRL update, or None if these settings do not fit in memory."""
    try:
        return isolate(partial(time_trl, recipe, batch, 1, settings.micro_batch, settings.weights))
    except torch.OutOfMemoryError:
        return None


def ranked(sweep: Sweep) -> list[Settings]:
    """Returns the settings that fit in memory, fastest first."""
    seconds = {settings: timing.seconds[0] for settings, timing in sweep.items() if timing}
    return sorted(seconds, key=seconds.__getitem__)


def sweep_summary(sweep: Sweep) -> dict[str, Any]:
    """Returns the sweep's results in a form that can be printed as JSON."""
    return {str(settings): _summary([timing]) if timing else "out of memory" for settings, timing in sweep.items()}


def contest(isolate: Isolate, recipe: Recipe, batch: Batch, ranking: Sequence[Settings], rounds: int) -> dict[str, Any]:
    """Times llm-rl's defaults against the first of TRL's settings in `ranking` that fit, and returns a result row."""
    ours: list[Timing] = []
    theirs: list[Timing] = []
    candidates = list(ranking)
    while len(theirs) < rounds:
        if not candidates:
            raise SystemExit("None of TRL's settings fit in memory. Sweep smaller ones with --micro-batches.")
        if timing := try_trl(isolate, recipe, batch, candidates[0]):
            theirs.append(timing)
            ours.append(isolate(partial(time_ours, recipe, batch, 1)))
        else:
            del candidates[0]
            theirs.clear()
    results = {"llm-rl": _summary(ours), "trl": _summary(theirs)}
    return {
        "prompt_tokens": sum(len(group.prompt.token_ids) for group in batch.groups),
        "completion_tokens": sum(len(c.token_ids) for group in batch.groups for c in group.episodes),
        "trl_best": str(candidates[0]),
        **results,
        "gradient_difference": gradient_difference(ours[0], theirs[0]),
        "speed_up": round(results["trl"]["median_seconds"] / results["llm-rl"]["median_seconds"], 2),
    }


def gradient_difference(ours: Timing, theirs: Timing) -> float:
    """Returns the norm of the difference between the two gradients, divided by the norm of TRL's."""
    return float(np.linalg.norm(ours.first_gradient - theirs.first_gradient) / np.linalg.norm(theirs.first_gradient))


def _summary(timings: list[Timing]) -> dict[str, Any]:
    seconds = [round(value, 3) for timing in timings for value in timing.seconds]
    return {
        "median_seconds": statistics.median(seconds),
        "seconds": seconds,
        "peak_gib": round(max(timing.peak_gib for timing in timings), 2),
        "first_grad_norm": timings[0].first_grad_norm,
    }
