"""The `Sampler` protocol, and the requests that a sampler takes."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from llm_rl.records import Group, Prompt, StopReason

Ticket = int
"""Identifies a submitted request."""


@dataclass(slots=True)
class PartialEpisode:
    """The tokens that an episode has so far."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: StopReason | None = None
    """None until the episode has ended."""


@dataclass(frozen=True, slots=True)
class Request:
    """Asks for one group: `count` episodes that follow `prompt`."""

    prompt: Prompt
    count: int
    max_new_tokens: int
    """The most tokens that an episode may have, including those from before a suspension."""
    temperature: float
    """Zero picks the likeliest token."""
    seed: int
    """Episode i is drawn with the seed `seed + i`. Make it with `derive_seed`."""
    top_p: float = 1.0
    """Draws only from the likeliest tokens that together reach this probability. Below 1, it would bias training."""
    needs_logprobs: bool = True
    """If false, the sampler may leave out log-probabilities."""
    stop: tuple[str, ...] = ()
    """An episode ends with the token that completes one of these strings. The prompt is not searched."""
    priority: int = 0
    """Servers sample lower numbers first. The other samplers ignore it."""
    started: tuple[PartialEpisode, ...] = ()
    """Set by `Sampler.suspend`: all `count` episodes, as far as they had come."""
    started_version: int | None = None
    """The version of the oldest weights that drew a token of `started`."""


class Sampler(Protocol):
    """Turns requests into groups of episodes.

        sampler.load_weights(policy.weights(sampler.takes_merged), version=0)
        tickets = [sampler.submit(request) for request in requests]
        groups = sampler.take_finished(tickets, at_least=8)
        unfinished = sampler.suspend()
        ...  # update the policy, and load its new weights
        tickets = [sampler.submit(request) for request in unfinished.values()]

    Ranks that share a tensor-parallel engine must make every call together, except `submit`.
    """

    takes_merged: bool = False
    """Whether a LoRA adapter must arrive merged into the base weights. Pass it to `Policy.weights`."""
    is_remote: bool = False
    """A remote sampler works in the background, even during an update, and only the main rank submits to it.

    Otherwise each rank has its own sampler, which works only inside `take_finished`. Its requests must be finished or
    suspended before `load_weights` and `release_memory`.
    """

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Samples from `Policy.weights()` from now on. Raises `TrainingError` if any weight was not taken."""

    def submit(self, request: Request) -> Ticket:
        """Queues a request, and returns at once."""

    def take_finished(self, tickets: Collection[Ticket], at_least: int = 1) -> dict[Ticket, Group]:
        """Waits until `at_least` of these requests have finished, and returns all of them that have.

        Each group is returned only once. Raises `SamplerLost` if the weights must be loaded again first.
        """

    def suspend(self) -> dict[Ticket, Request]:
        """Stops every unfinished request, and returns it with the tokens drawn so far.

        To continue one, submit it again, under the same weights or newer ones. Finished groups can still be taken.
        """

    def release_memory(self) -> None:
        """Makes room for the update. Call `load_weights` before sampling again."""

    def close(self) -> None:
        """Frees the sampler's memory and connections for good."""

    def sample(self, requests: Sequence[Request]) -> list[Group]:
        """Submits the requests and waits for all of them. Returns their groups in the same order."""
        tickets = [self.submit(request) for request in requests]
        groups = self.take_finished(tickets, at_least=len(tickets))
        return [groups[ticket] for ticket in tickets]

    def submit_to_each(self, request: Request) -> list[Ticket]:
        """Submits the request once to every copy of the weights, such as every server."""
        return [self.submit(request)]

    def take_idle_seconds(self) -> float:
        """Returns how long a remote sampler has had nothing to do since the last call."""
        return 0.0


def derive_seed(*parts: int | str) -> int:
    """Returns a seed hashed from `parts`. Consecutive seeds would make groups share episodes: see `Request.seed`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
