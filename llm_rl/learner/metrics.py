"""Per-token measurements of an update, averaged over all micro-batches and ranks."""

from collections import Counter

import torch
from torch import Tensor

from llm_rl.algorithms.kl import kl_estimate
from llm_rl.algorithms.loss import LossInputs, squared_value_errors, surrogate_log_ratio
from llm_rl.config.schema import LossConfig
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.micro_batches import MicroBatch


class Metrics:
    """Running sums by name. They stay on the device until the end, so that measuring never makes the host wait."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor | float] = {}
        self._counts: Counter[str] = Counter()

    def add(self, **measurements: Tensor) -> None:
        """Adds every element of each tensor to the mean of that name."""
        for name, values in measurements.items():
            self._sums[name] = self._sums.get(name, 0.0) + values.detach().double().sum()
            self._counts[name] += values.numel()

    def add_for(self, batch: MicroBatch, **measurements: Tensor) -> None:
        """Adds measurements of `batch`, unless it is a filler."""
        if not batch.is_filler:
            self.add(**measurements)

    @torch.no_grad()
    def measure(self, batch: MicroBatch, inputs: LossInputs, config: LossConfig) -> None:
        """Adds how far the policy has moved from the old one, and the critic's error if there is a critic."""
        policy, old = inputs.logprobs, inputs.old_logprobs
        ratio = surrogate_log_ratio(inputs, config).double().exp()
        past_band = (ratio - ratio.clamp(*config.band)).abs()
        self.add_for(
            batch,
            kl_old=kl_estimate(old, old, policy),
            total_variation=(policy - old).double().expm1().abs() / 2,
            outside_band=past_band > 0,
            past_band=past_band,
        )
        if inputs.values is not None:
            self.add_for(batch, value_loss=squared_value_errors(inputs))

    def over_ranks(self, ranks: Ranks) -> tuple[dict[str, float], Counter[str]]:
        """Returns each measurement's mean, and the number of tokens behind it. Collective: call it on all ranks."""
        gathered = ranks.gather(({name: float(total) for name, total in self._sums.items()}, self._counts))
        counts = sum((counts for _, counts in gathered), Counter[str]())
        return {name: sum(sums.get(name, 0.0) for sums, _ in gathered) / counts[name] for name in counts}, counts
