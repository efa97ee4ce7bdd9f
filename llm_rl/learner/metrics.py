"""Per-token measurements of an update, averaged over all micro-batches and ranks."""

from collections import Counter

from torch import Tensor

from llm_rl.distributed.ranks import Ranks


class Metrics:
    """Sums stay on the device until the end, so that measuring never makes the host wait."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor | float] = {}
        self._counts: Counter[str] = Counter()

    def add(self, **measurements: Tensor) -> None:
        for name, values in measurements.items():
            self._sums[name] = self._sums.get(name, 0.0) + values.detach().double().sum()
            self._counts[name] += values.numel()

    def over_ranks(self, ranks: Ranks) -> tuple[dict[str, float], Counter[str]]:
        """Each measurement's mean, and the number of tokens behind it."""
        gathered = ranks.gather(({name: float(total) for name, total in self._sums.items()}, self._counts))
        counts = sum((counts for _, counts in gathered), Counter[str]())
        return {name: sum(sums.get(name, 0.0) for sums, _ in gathered) / counts[name] for name in counts}, counts
