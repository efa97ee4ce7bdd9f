"""The reward for generated tasks: 1 where every answer that a reply gives is right, else 0."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from reward_models.extraction import Format
from reward_models.functions import RewardError, RewardFunction, text_of
from reward_models.gym.answers import MAX_CHARACTERS, given_answers, spellings
from reward_models.gym.reading import Puzzle, Unreadable
from reward_models.gym.tasks import TASKS

COLUMN = "reasoning_gym"
"""Holds a generated row's `Puzzle`, as JSON."""


def is_right(answer: str, puzzle: Puzzle) -> bool:
    """Returns whether any spelling of the answer passes the check of the puzzle's task."""
    for spelling in spellings(answer) if len(answer) <= MAX_CHARACTERS else ():
        with suppress(Unreadable):
            if spelling and TASKS[puzzle["task"]].check(spelling, puzzle):
                return True
    return False


class ReasoningGymReward:
    """A reward function in TRL's convention. Rows that no task generated get None, or are scored by `otherwise`.

    With `format`, an answer given in any other way earns nothing.
    """

    def __init__(self, format: Format | None = None, otherwise: RewardFunction | None = None) -> None:
        self.__name__, self.format, self.otherwise = COLUMN, format, otherwise

    def __call__(
        self, completions: Sequence[Any], log_extra: Callable[[str, list[Any]], None] | None = None, **columns: Any
    ) -> list[float | None]:
        count = len(completions)
        puzzles = columns.pop(COLUMN, None) or [None] * count
        truncated, prompts = columns.get("truncated") or [False] * count, columns.get("prompts") or [""] * count
        scores: dict[int, float | None] = {}
        notes: dict[str, dict[int, Any]] = {"extracted": {}, "reason": {}}
        for index in (index for index in range(count) if puzzles[index]):
            reply, question = text_of(completions[index]), text_of(prompts[index])
            graded = self._grade(reply, _puzzle(puzzles[index]), truncated[index], question)
            scores[index], notes["extracted"][index], notes["reason"][index] = graded

        others = [index for index in range(count) if index not in scores]
        if self.otherwise and others:

            def note(name: str, values: list[Any]) -> None:
                notes.setdefault(name, {}).update(zip(others, values, strict=True))

            arguments = {
                name: [value[index] for index in others] if isinstance(value, list) else value
                for name, value in (columns | {"completions": list(completions)}).items()
            }
            scores.update(zip(others, self.otherwise(**arguments, log_extra=note), strict=True))
        if log_extra:
            for name, values in notes.items():
                log_extra(name, [values.get(index) for index in range(count)])
        return [scores.get(index) for index in range(count)]

    def _grade(self, reply: str, puzzle: Puzzle, truncated: bool, question: str) -> tuple[float, str | None, str]:
        """Returns the score, the answer that was found, and the reason."""
        found = given_answers(reply, truncated, self.format, question, TASKS[puzzle["task"]].is_short)
        if not (answers := list(dict.fromkeys(found))):
            return 0.0, None, "no final answer"
        if all(is_right(answer, puzzle) for answer in answers):
            return 1.0, answers[-1], "correct"
        return 0.0, ", ".join(answers), "wrong" if len(answers) == 1 else "several answers"


def _puzzle(text: Any) -> Puzzle:
    with suppress(ValueError, TypeError, KeyError):
        if (puzzle := json.loads(text))["task"] in TASKS:
            return puzzle
    raise RewardError(f"The column '{COLUMN}' is kept for generated tasks, but holds {str(text)[:80]!r}. Rename it.")
