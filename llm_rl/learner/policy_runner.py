"""Runs micro-batches through the policy. Scoring passes and step rules share this."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor, nn

from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.engine import Engine
from llm_rl.learner.micro_batches import MicroBatch, MiniBatch
from llm_rl.policy.model import Policy


@dataclass(frozen=True)
class PolicyRunner:
    """Runs forward passes and optimizer steps for the learner.

    Every method is collective: call it on all ranks. A `model` argument of None means the policy.
    """

    policy: Policy
    engine: Engine
    ranks: Ranks
    temperature: float

    def micro_batches(self, minibatches: Sequence[MiniBatch], model: nn.Module | None = None) -> Iterator[MicroBatch]:
        """Yields each micro-batch, with its shared prefix already computed by `model`.

        Iterate to the end, and do not change the weights on the way. With gradients on, the prefix's own backward pass
        follows the last micro-batch of each mini-batch.
        """
        for minibatch in minibatches:
            prefix = minibatch[0].prefix
            with prefix.computed(model or self.engine.module, self._backward_from_prefix) if prefix else nullcontext():
                yield from minibatch

    def logprobs(self, batch: MicroBatch, model: nn.Module | None = None) -> Tensor:
        """Returns [tokens]: the log-probability of each drawn token under `model`."""
        return (model or self.engine.module)(batch.inputs, self.temperature)

    def logprobs_and_values(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Returns the policy's log-probabilities and the critic's values, each [tokens], from one pass."""
        logprobs, values = self.engine.module(batch.inputs, self.temperature, with_values=True)
        return logprobs, values

    def step(self, lr: float) -> float:
        """Takes one optimizer step at `lr`, and returns the gradient's norm. If that is not finite, nothing changes."""
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        return self.engine.step()

    def _backward_from_prefix(self, loss: Tensor) -> None:
        # The engine multiplies every loss by the number of ranks. This loss is built from gradients that already carry
        # that factor, so it must not get it twice.
        self.engine.backward(loss / self.ranks.size)
