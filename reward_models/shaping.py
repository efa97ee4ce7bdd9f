"""Rewards for the form of a reply, whatever it says."""

import re
from collections.abc import Sequence
from typing import Any

from reward_models.extraction import Format, extract_answer
from reward_models.functions import text_of
from reward_models.reasoning import REASONING_TAG


class FormatReward:
    """Scores 1 for a reply that has one answer in `format`, and otherwise 0.

    With `reasoning`, the reply must also start with one closed reasoning block.
    """

    def __init__(self, format: Format = "boxed", reasoning: bool = False) -> None:
        self.__name__, self.format, self.reasoning = "format", format, reasoning

    def __call__(self, completions: Sequence[Any], truncated: Sequence[bool] | None = None, **_: Any) -> list[float]:
        rows = zip(completions, truncated or [False] * len(completions), strict=True)
        return [float(self._conforms(text_of(completion).lstrip(), cut_off)) for completion, cut_off in rows]

    def _conforms(self, reply: str, truncated: bool) -> bool:
        if self.reasoning:
            closes = [any(tag.groups()) for tag in REASONING_TAG.finditer(reply)]
            if closes != [False, True] or not REASONING_TAG.match(reply):
                return False
        parts = extract_answer(reply, truncated, self.format).parts
        return len(parts) == 1 and not re.search(r"\?|\bor\b", parts[0])


class LengthPenalty:
    """Scores 0 up to `free_tokens`, and then falls evenly to -1 at `max_tokens`."""

    def __init__(self, free_tokens: int, max_tokens: int) -> None:
        if not 0 <= free_tokens < max_tokens:
            raise ValueError("free_tokens must be at least 0 and below max_tokens")
        self.__name__, self.free_tokens, self.max_tokens = "length", free_tokens, max_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        span = self.max_tokens - self.free_tokens
        return [max(-1.0, min(0.0, (self.free_tokens - len(ids)) / span)) for ids in completion_ids]
