"""The sampler gap: the mean absolute difference between the sampler's and the trainer's log-probabilities.

A small gap is rounding noise. A large one means that the sampler does not hold the policy that is being trained.
`Learner.update` measures it.
"""

import math

from llm_rl.config.schema import SamplingConfig
from llm_rl.errors import TrainingError
from llm_rl.records import Prompt
from llm_rl.sampling.protocol import Request, derive_seed

_PROBE_EPISODES = 4
_PROBE_TOKENS = 32


def probe_request(prompt: Prompt, config: SamplingConfig, version: int) -> Request:
    """Returns a request for a few short episodes, on which to measure the gap of the weights of `version`."""
    max_new_tokens = min(config.max_new_tokens, _PROBE_TOKENS)
    return Request(prompt, _PROBE_EPISODES, max_new_tokens, config.temperature, derive_seed("probe", version))


def check_sampler_gap(gap: float, tokens: int, config: SamplingConfig) -> None:
    """Raises `TrainingError` if a gap that was measured on this many tokens is too large for rounding noise."""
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
