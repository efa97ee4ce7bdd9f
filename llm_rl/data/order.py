"""Which prompts train, in what order, and which are held out."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from llm_rl.errors import InputError
from llm_rl.records import Prompt


class PromptOrder:
    """An endless sequence of shuffled passes. A position in it is all that a checkpoint needs."""

    def __init__(self, prompts: Sequence[Prompt], seed: int) -> None:
        self._prompts, self._seed = prompts, seed
        self._pass, self._permutation = -1, np.empty(0, dtype=int)

    def take(self, position: int, count: int) -> list[Prompt]:
        return [self._at(index) for index in range(position, position + count)]

    def _at(self, position: int) -> Prompt:
        number, offset = divmod(position, len(self._prompts))
        if number != self._pass:
            self._pass = number
            self._permutation = np.random.default_rng([self._seed, number]).permutation(len(self._prompts))
        return self._prompts[self._permutation[offset]]


def hold_out(prompts: Sequence[Prompt], share: float) -> tuple[list[Prompt], list[Prompt]]:
    """Training and held-out prompts. Repeats of a prompt stay on one side, and the seed has no say."""
    keys = [hashlib.sha256(repr(prompt.content).encode()).digest() for prompt in prompts]
    distinct = sorted(set(keys))
    count = max(1, round(share * len(distinct)))
    if count >= len(distinct):
        raise InputError(f"data.holdout={share} leaves none of {len(distinct)} prompts to train on. Lower it.")
    held = set(distinct[:count])
    sides: tuple[list[Prompt], list[Prompt]] = ([], [])
    for prompt, key in zip(prompts, keys, strict=True):
        sides[key in held].append(prompt)
    return sides


def fingerprint(prompts: Sequence[Prompt]) -> str:
    """Of the rows, not of where the file lies; and not of token ids, because some templates write today's date."""
    digest = hashlib.sha256()
    for prompt in prompts:
        row = [prompt.content, prompt.answer, prompt.columns]
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())
    return f"{len(prompts)} prompts, digest {digest.hexdigest()[:16]}"
