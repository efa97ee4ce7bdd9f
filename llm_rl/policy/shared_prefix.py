"""The tokens that every prompt begins with, such as a system prompt, computed once for many micro-batches."""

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

# With the reference's, a stem's passes are five forward passes' work, where each copy that it replaces is four.
_COST_IN_COPIES = 1.25
# In micro-batches. However short the stem, its passes read all weights, and sharded ones also cross the network.
_LEAST_SAVING, _LEAST_SAVING_SHARDED = 0.25, 2


def common_prefix(prompts: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Each prompt keeps at least its last token, which predicts its completions' first."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def prefix_worth_sharing(rollouts: Sequence[Rollout], plan: list[list[list[int]]], budget: int) -> tuple[int, ...]:
    """The same on all ranks, and empty where it would save little."""
    copies = max(sum(len({rollouts[index].prompt_ids for index in batch}) for batch in share) for share in plan)
    prefix = common_prefix({rollout.prompt_ids for rollout in rollouts})
    least = budget * (_LEAST_SAVING_SHARDED if len(plan) > 1 else _LEAST_SAVING)
    return prefix if len(prefix) * (copies - _COST_IN_COPIES) >= least else ()


class SharedPrefix:
    """Micro-batches attend to its keys and values as constants, whose gradients it takes back through the model."""

    def __init__(self, scorer: FastScorer, token_ids: tuple[int, ...]) -> None:
        self._scorer, self._length = scorer, len(token_ids)
        # An ordinary micro-batch, so that a sharded engine sees its usual order of modules.
        self._inputs = scorer.prepare([Rollout(token_ids, Episode([0], [0.0], "end_token"), [0.0])])
        self._states: dict[int, Tensor] = {}
        """By layer: [keys and values, tokens, heads, head size], in fp32 to sum micro-batches' gradients."""

    def prepare(self, rollouts: Sequence[Rollout]) -> Inputs:
        """These inputs work only inside `computed`."""
        return _attending_through(self._after_stem, self._scorer.prepare(rollouts, self._length))

    @contextmanager
    def computed(self, module: nn.Module, backward: Callable[[Tensor], None]) -> Iterator[None]:
        """The weights must not change inside. With gradients on, it ends with the stem's own backward pass."""
        with torch.no_grad():
            self._states = {index: states.requires_grad_() for index, states in self._run(module)[1].items()}
        try:
            yield
            if torch.is_grad_enabled():
                backward(self._loss(module))
        finally:
            self._states = {}

    def _loss(self, module: nn.Module) -> Tensor:
        """Running the stem again costs little, and no engine has to keep one graph through others' backward passes."""
        gradients = {index: held.grad for index, held in self._states.items() if held.grad is not None}
        self._states = {}
        logprob, states = self._run(module)
        everything = 0 * logprob.sum()  # ZeRO's hooks must fire for every module
        return sum(((states[index] * gradient).sum() for index, gradient in gradients.items()), everything)

    def _run(self, module: nn.Module) -> tuple[Tensor, dict[int, Tensor]]:
        states: dict[int, Tensor] = {}

        def recording(attend: Attend, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            if is_recording:
                states[layer.index] = torch.cat([key.transpose(1, 2), value.transpose(1, 2)]).float()
            return attend(query, key, value, layer)

        is_recording = True
        logprob = module(_attending_through(recording, self._inputs), 1.0)
        is_recording = False  # a checkpointed layer runs again later, and holding its states would hold its weights
        return logprob, states

    def _after_stem(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        pairs = zip(self._states[layer.index].to(key.dtype).split(1), (key, value), strict=True)
        key, value = (torch.cat([prefix, own.transpose(1, 2)], dim=1).transpose(1, 2) for prefix, own in pairs)
        return attend(query, key, value, layer)


def _attending_through(wrapper: Callable[..., Tensor], inputs: Inputs) -> Inputs:
    arguments = inputs.model_arguments
    return replace(inputs, model_arguments=arguments | {"attend": partial(wrapper, arguments["attend"])})
