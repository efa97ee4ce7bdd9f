"""The order in which prompts train."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np


class PromptOrder:
    """An endless sequence of shuffled passes over some sources. A position in it is all that a checkpoint needs.

    A pass is as long as all sources together. Weights divide it between them, and each source goes through all
    its rows before it repeats one. Without any weight, a pass has every row once.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float | None], seed: int) -> None:
        self._sizes, self._seed, self._quotas = sizes, seed, list(sizes)
        if any(weights):
            shares = np.array([weight or 1.0 for weight in weights])
            # A short pass is stretched, so that rounding cannot distort the weights.
            self._quotas = np.maximum(1, np.rint(shares / shares.sum() * max(sum(sizes), 10_000))).astype(int).tolist()
        self._starts = np.cumsum([0, *self._quotas])
        self._shuffled = lru_cache(maxsize=2 * len(sizes) + 2)(self._shuffle)

    def take(self, position: int, count: int) -> list[tuple[int, int]]:
        """Pairs of a source and an index into it."""
        return [self._at(index) for index in range(position, position + count)]

    def _at(self, position: int) -> tuple[int, int]:
        number, offset = divmod(position, int(self._starts[-1]))
        source, earlier = (int(values[offset]) for values in self._shuffled(-1, number))
        cycle, index = divmod(number * self._quotas[source] + earlier, self._sizes[source])
        return source, int(self._shuffled(source, cycle)[0][index])

    def _shuffle(self, source: int, number: int) -> tuple[np.ndarray, ...]:
        """A source's rows; or for -1, a pass's sources, each with how often it has come before."""
        random = np.random.default_rng([self._seed, source + 1, number])
        if source >= 0:
            return (random.permutation(self._sizes[source]),)
        sources = random.permutation(np.repeat(np.arange(len(self._sizes)), self._quotas))
        return sources, np.argsort(np.argsort(sources, kind="stable")) - self._starts[sources]
