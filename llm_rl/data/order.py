"""The fixed orders in which prompts are trained on: shuffled, or as the files have them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

# With weights, a pass has at least this many positions, so that rounding cannot distort the weights.
_SHORTEST_WEIGHTED_PASS = 10_000


class PromptOrder:
    """An endless sequence of passes over the rows of some sources. Any position can be looked up directly.

    Without weights, a pass has every row once. With weights, they divide a pass between the sources, and a source
    with no weight counts as 1. Either way, a source goes through all its rows before it repeats one.

    With `seed=None`, nothing is shuffled, and each source gives its rows from first to last. Sources without weights
    follow one another, and weighted ones are interleaved evenly. For two sources, of rows "abc" and "xy":

        no weights:       a b c x y  a b c x y ...
        weights 2 and 1:  a x b  c y a  b x c ...
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float | None], seed: int | None) -> None:
        self._sizes = sizes
        self._seed = seed
        self._is_weighted = any(weights)
        self._quotas = _weighted_quotas(sizes, weights) if self._is_weighted else list(sizes)
        """How many positions of a pass each source fills."""
        self._pass = lru_cache(maxsize=2)(self._make_pass)
        self._rows = lru_cache(maxsize=2 * len(sizes))(self._order_rows)

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Returns the source at that position, and the index of the row in it."""
        pass_number, offset = divmod(position, sum(self._quotas))
        sources, turns = self._pass(pass_number)
        source = int(sources[offset])
        cycle, index = divmod(pass_number * self._quotas[source] + int(turns[offset]), self._sizes[source])
        return source, int(self._rows(source, cycle)[index])

    def _make_pass(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the source at each position of a pass, and how often that source came earlier in the pass."""
        sources = np.repeat(np.arange(len(self._sizes)), self._quotas)
        if self._seed is not None:
            sources = np.random.default_rng([self._seed, 0, number]).permutation(sources)
        elif self._is_weighted:
            evenly_spaced = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self._quotas])
            sources = sources[np.argsort(evenly_spaced, kind="stable")]
        starts = np.cumsum([0, *self._quotas])
        return sources, np.argsort(np.argsort(sources, kind="stable")) - starts[sources]

    def _order_rows(self, source: int, cycle: int) -> np.ndarray:
        """Returns the order of a source's rows, on its `cycle`-th time through them."""
        if self._seed is None:
            return np.arange(self._sizes[source])
        return np.random.default_rng([self._seed, source + 1, cycle]).permutation(self._sizes[source])


def _weighted_quotas(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    shares = np.array([weight or 1.0 for weight in weights])
    length = max(sum(sizes), _SHORTEST_WEIGHTED_PASS)
    return np.maximum(1, np.rint(shares / shares.sum() * length)).astype(int).tolist()
