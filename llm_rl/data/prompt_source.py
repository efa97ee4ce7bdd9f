"""Which prompts a run samples next. A new `data.order` is a `PromptSource`, chosen in `RunPlan.prompt_source`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol, TypedDict

from llm_rl.data.order import PromptOrder
from llm_rl.data.problems import Problems
from llm_rl.data.rendering import Renderer
from llm_rl.records import Prompt, ScoredGroup


@dataclass(frozen=True, slots=True)
class TakenPrompt:
    """One use of a prompt. On a later pass the same prompt has the same `prompt.id`, but a new `position`."""

    position: int
    """Its place in the sequence of all prompts that the run takes, from 0."""
    prompt: Prompt


class PromptState(TypedDict):
    """What a checkpoint keeps of a `PromptSource`. Each key is a field of `Progress`."""

    prompts_seen: int
    """How many positions have been given out."""
    unfinished: list[int]
    """The positions that were given out, but that no step has used."""


class PromptSource(Protocol):
    """An endless supply of tokenised training prompts.

    Each rank has its own, and makes the same calls on it, so they agree without communicating.

        taken = source.take(4)
        source.observe(scored_groups)  # of the first three: the last is still being sampled
        state = source.state_dict(unfinished=taken[3:])
        resumed.load_state_dict(state)  # resumed.take(1) == taken[3:]
    """

    def take(self, count: int) -> list[TakenPrompt]:
        """Returns the next `count` prompts. Those that a restored state lists as unfinished come first."""

    def peek(self) -> Prompt:
        """Returns the prompt at the first position that has not been given out, without taking it."""

    def observe(self, groups: Sequence[ScoredGroup]) -> None:
        """Takes the outcomes of training prompts, including flat groups. `Prompt.id` says whose each is."""

    def state_dict(self, unfinished: Iterable[TakenPrompt] = ()) -> PromptState:
        """Returns the state to resume from, and changes nothing in this source.

        `unfinished` hands back prompts that were taken but that no step has used. A resumed run takes them again.
        """

    def load_state_dict(self, state: PromptState) -> None:
        """Continues from a state that `state_dict` returned."""


class FixedOrderSource:
    """The `PromptSource` for `data.order: shuffled` and `file`, where outcomes do not affect the order."""

    def __init__(self, sources: Sequence[Problems], renderer: Renderer, seed: int | None) -> None:
        """`seed` shuffles the prompts. None keeps the files' order."""
        self._sources = sources
        self._renderer = renderer
        self._order = PromptOrder([len(each) for each in sources], [each.weight for each in sources], seed)
        self._first_ids = list(accumulate(map(len, sources), initial=0))
        self._next_position = 0
        self._to_repeat: list[int] = []

    def take(self, count: int) -> list[TakenPrompt]:
        repeated = self._to_repeat[:count]
        del self._to_repeat[:count]
        new = range(self._next_position, self._next_position + count - len(repeated))
        self._next_position = new.stop
        positions = [*repeated, *new]
        return list(map(TakenPrompt, positions, self._prompts_at(positions)))

    def peek(self) -> Prompt:
        return self._prompts_at([self._next_position])[0]

    def observe(self, groups: Sequence[ScoredGroup]) -> None:
        pass

    def state_dict(self, unfinished: Iterable[TakenPrompt] = ()) -> PromptState:
        positions = [taken.position for taken in unfinished]
        return {"prompts_seen": self._next_position, "unfinished": positions + self._to_repeat}

    def load_state_dict(self, state: PromptState) -> None:
        self._next_position = state["prompts_seen"]
        self._to_repeat = list(state["unfinished"])

    def _prompts_at(self, positions: Iterable[int]) -> list[Prompt]:
        rows = (self._order[position] for position in positions)
        prompts = [replace(self._sources[source][index], id=self._first_ids[source] + index) for source, index in rows]
        return self._renderer.tokenised(prompts)
