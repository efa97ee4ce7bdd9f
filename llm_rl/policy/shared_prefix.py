"""Computes the tokens that all prompts begin with, such as a system prompt, once for many micro-batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor, nn

from llm_rl.policy.ops.attention import Attend, Layer
from llm_rl.policy.scorers import FastScorer, Inputs
from llm_rl.records import Episode, Rollout

# Counting the reference pass, a shared prefix costs as much as five forward passes over its tokens. A copy of those
# tokens inside a prompt costs four, so sharing them costs as much as 5/4 copies.
_COST_IN_COPIES = 1.25
# The least saving that is worth it, in micro-batches. However short the prefix is, its passes read all the weights,
# and sharded weights also have to cross the network.
_LEAST_SAVING, _LEAST_SAVING_SHARDED = 0.25, 2


def common_prefix(prompts: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Returns the tokens that all prompts begin with. It excludes any prompt's last token, which predicts the reply."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def prefix_worth_sharing(rollouts: Sequence[Rollout], plan: list[list[list[int]]], budget: int) -> tuple[int, ...]:
    """Returns the common prefix, or () if sharing it would save little. All ranks get the same answer.

    `plan` comes from `plan_micro_batches`, and `budget` is the number of tokens in a micro-batch.
    """
    copies = max(sum(len({rollouts[index].prompt_ids for index in batch}) for batch in share) for share in plan)
    prefix = common_prefix({rollout.prompt_ids for rollout in rollouts})
    least = budget * (_LEAST_SAVING_SHARDED if len(plan) > 1 else _LEAST_SAVING)
    return prefix if len(prefix) * (copies - _COST_IN_COPIES) >= least else ()


class SharedPrefix:
    """The keys and values of a common prefix, which the micro-batches of one mini-batch attend to.

    The micro-batches treat them as leaf tensors, so gradients collect there. One last backward pass then takes those
    gradients back through the model.
    """

    def __init__(self, scorer: FastScorer, token_ids: tuple[int, ...]) -> None:
        self._scorer = scorer
        self._length = len(token_ids)
        # The prefix runs as an ordinary micro-batch, so that DeepSpeed sees the modules in their usual order.
        self._inputs = scorer.prepare([Rollout(token_ids, Episode([0], [0.0], "end_token"), [0.0])])
        self._states: dict[int, Tensor] = {}
        """Each layer's keys and values, as [2, tokens, heads, head size]. They are fp32, as gradients add up there."""

    def prepare(self, rollouts: Sequence[Rollout]) -> Inputs:
        """Returns inputs that leave the prefix out. They can be run only inside `computed`."""
        return _attending_through(self._attend_after_prefix, self._scorer.prepare(rollouts, self._length))

    @contextmanager
    def computed(self, module: nn.Module, backward: Callable[[Tensor], None]) -> Iterator[None]:
        """Computes the prefix with `module`, and holds it for the block. The weights must not change inside.

        With gradients on, it ends by calling `backward` on a loss that gives the prefix's share of the gradient.
        """
        with torch.no_grad():
            self._states = {index: states.requires_grad_() for index, states in self._run(module)[1].items()}
        try:
            yield
            if torch.is_grad_enabled():
                backward(self._loss(module))
        finally:
            self._states = {}

    def _loss(self, module: nn.Module) -> Tensor:
        """Returns a loss whose gradient at the prefix's keys and values is the one that the micro-batches left there.

        It runs the prefix again. That costs little, and saves the engine from keeping a graph alive through other
        backward passes.
        """
        gradients = {index: held.grad for index, held in self._states.items() if held.grad is not None}
        self._states = {}
        logprob, states = self._run(module)
        zero = 0 * logprob.sum()  # it takes the backward pass through every module, as ZeRO's hooks require
        return sum(((states[index] * gradient).sum() for index, gradient in gradients.items()), zero)

    def _run(self, module: nn.Module) -> tuple[Tensor, dict[int, Tensor]]:
        states: dict[int, Tensor] = {}

        def recording(attend: Attend, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            if is_recording:
                states[layer.index] = torch.cat([key.transpose(1, 2), value.transpose(1, 2)]).float()
            return attend(query, key, value, layer)

        is_recording = True
        logprob = module(_attending_through(recording, self._inputs), 1.0)
        # A checkpointed layer runs again in the backward pass. Recording its states then would keep its weights alive.
        is_recording = False
        return logprob, states

    def _attend_after_prefix(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        pairs = zip(self._states[layer.index].to(key.dtype).split(1), (key, value), strict=True)
        key, value = (torch.cat([prefix, own.transpose(1, 2)], dim=1).transpose(1, 2) for prefix, own in pairs)
        return attend(query, key, value, layer)


def _attending_through(wrapper: Callable[..., Tensor], inputs: Inputs) -> Inputs:
    arguments = inputs.model_arguments
    return replace(inputs, model_arguments=arguments | {"attend": partial(wrapper, arguments["attend"])})
