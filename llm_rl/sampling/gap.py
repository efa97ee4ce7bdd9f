"""Telling rounding noise between sampler and trainer from two different policies."""

import math

from llm_rl.config.schema import SamplingConfig
from llm_rl.errors import TrainingError


def check_sampler_gap(gap: float, tokens: int, config: SamplingConfig) -> None:
    # A mean over few tokens is noisy, and a low temperature magnifies rounding in the logits.
    limit = config.max_gap * (1 + 4 / math.sqrt(tokens)) / min(config.temperature, 1)
    if math.isnan(gap):
        raise TrainingError("The model's log-probabilities are not numbers. Lower optimizer.lr and run again.")
    if gap > limit:
        raise TrainingError(
            f"The sampler and the trainer hold different policies: their log-probabilities differ by {gap:.3f} a token "
            f"(the limit is {limit:.3f}). Try sampling.backend=embedded. If model.dtype=float32 closes the gap, it is "
            "this model's rounding noise, and sampling.max_gap can be raised."
        )
