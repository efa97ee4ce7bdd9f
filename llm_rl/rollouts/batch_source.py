"""The `BatchSource` protocol, which is all that the training loop knows about where its data comes from."""

from dataclasses import dataclass, field
from typing import Protocol

from llm_rl.data.prompt_source import PromptState
from llm_rl.records import Group, Row, ScoredGroup
from llm_rl.runs.checkpoints import Progress


@dataclass(frozen=True)
class Batch:
    """The data for one step. If the second of three groups was dropped for being flat, `trained` is [0, 2]."""

    groups: list[ScoredGroup]
    """Every group of the step, whether or not it is trained on. The logs cover them all."""
    trained: list[int]
    """The indices in `groups` of those to train on."""
    probe: list[Group] = field(default_factory=list)
    """Fresh samples for measuring the sampler gap, if `groups` may come from older weights."""
    metrics: Row = field(default_factory=dict)
    """The source's own entries for the step's row of metrics."""

    @property
    def trained_groups(self) -> list[ScoredGroup]:
        return [self.groups[index] for index in self.trained]


class BatchSource(Protocol):
    """Gives the loop one batch for each step. `Collector` does so by sampling, but a source needs no sampler.

    Every method is collective: call it on all ranks. They all get the same result.
    """

    def advance_to(self, progress: Progress, last_step: int) -> None:
        """Tells the source that the policy now has the weights after `progress.step`, in a run of `last_step` steps."""

    def next_batch(self) -> Batch:
        """Returns the batch for the step after the one given to `advance_to`, and leaves memory free for the update."""

    def score_held_out(self) -> list[ScoredGroup]:
        """Returns the current policy's scored replies to the held-out prompts."""

    def release_memory(self) -> None:
        """Frees device memory. Call `advance_to` again before asking for more groups."""

    def state_dict(self) -> PromptState:
        """Returns the position in the data from which a resumed run continues."""
