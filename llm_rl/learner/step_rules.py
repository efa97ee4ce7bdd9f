"""The `StepRule` protocol, and the default rule, which takes AdamW steps. `trpo.py` has TRPO's rule."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from llm_rl.algorithms.loss import Loss
from llm_rl.config.schema import AlgorithmConfig
from llm_rl.learner.metrics import Metrics
from llm_rl.learner.micro_batches import MicroBatch, MiniBatch
from llm_rl.learner.policy_runner import PolicyRunner
from llm_rl.learner.scoring_passes import store_old_logprobs


class StepRule(Protocol):
    """The part of the learner that changes the weights, given the mini-batches and a loss."""

    def steps(self, minibatches: Sequence[MiniBatch], loss: Loss, lr: float, metrics: Metrics) -> Iterator[float]:
        """Changes the weights so as to lower `loss`, and yields the gradient's norm after each step.

        A step whose norm is not finite must change nothing. Collective: call it on all ranks.
        """


class AdamRule:
    """Takes one AdamW step for each mini-batch, in each of `algorithm.epochs` epochs."""

    def __init__(self, runner: PolicyRunner, config: AlgorithmConfig) -> None:
        self._runner = runner
        self._config = config

    def steps(self, minibatches: Sequence[MiniBatch], loss: Loss, lr: float, metrics: Metrics) -> Iterator[float]:
        for _ in range(self._config.epochs):
            for minibatch in minibatches:
                for batch in self._runner.micro_batches([minibatch]):
                    self._runner.engine.backward(self._forward(batch, loss, metrics))
                yield self._runner.step(lr)

    def _forward(self, batch: MicroBatch, loss: Loss, metrics: Metrics) -> Tensor:
        if "returns" in batch.constants:
            logprobs, values = self._runner.logprobs_and_values(batch)
        else:
            logprobs, values = self._runner.logprobs(batch), None
        store_old_logprobs(batch, logprobs, metrics)
        inputs = batch.loss_inputs(logprobs, values)
        metrics.measure(batch, inputs, self._config.loss)
        return loss(inputs)
