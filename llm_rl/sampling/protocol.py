"""What the loop asks of a sampler."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from llm_rl.records import Group, Prompt


@dataclass(frozen=True, slots=True)
class Request:
    """Completions come from the whole distribution at `temperature`; zero means the likeliest token."""

    prompt: Prompt
    count: int
    max_new_tokens: int
    temperature: float
    seed: int
    top_p: float = 1.0
    """For evaluation alone: draw only from the likeliest tokens that together reach this probability."""
    needs_logprobs: bool = True
    """Without, a completion's may be empty."""


class Sampler(Protocol):
    takes_merged: bool = False
    """What to ask of `Policy.weights`."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Takes `Policy.weights()`. Raises `TrainingError` unless all of them are now in use."""

    def sample(self, requests: Sequence[Request]) -> list[Group]:
        """One group a request, in order."""

    def release_memory(self) -> None:
        """Makes room for the update. Weights must be loaded again before the next sample."""

    def close(self) -> None: ...


def derive_seed(*parts: int | str) -> int:
    """Hashed, because samplers give completion i the seed `seed + i`: neighbouring seeds would share samples."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
