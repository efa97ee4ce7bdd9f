"""Turning reasoning-gym's generated entries into rows, and dropping those whose answers are wrong."""

import json
import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context
from typing import Any

from reward_models.gym.formulas import evaluate
from reward_models.gym.moves import is_knights_move
from reward_models.gym.reading import items, number
from reward_models.gym.reward import COLUMN, ReasoningGymReward
from reward_models.gym.tasks import TASKS

Entry = dict[str, Any]
"""One problem as reasoning-gym generates it, with the keys `question`, `answer` and `metadata`."""


def as_row(task: str, entry: Entry) -> dict[str, str] | None:
    """Returns the entry as a row, or None if its answer is wrong or would not earn the full reward."""
    if task in _HAS_RIGHT_ANSWER and not _HAS_RIGHT_ANSWER[task](entry):
        return None
    answer = _own_answer(task, entry).strip()
    facts = {key: entry["metadata"][key] for key in TASKS[task].facts if key in entry["metadata"]}
    puzzle = json.dumps({"task": task, "answer": answer, **facts}, sort_keys=True, default=_plain)
    # This also catches a new release of reasoning-gym whose answers no longer match our check.
    if ReasoningGymReward()([f"<answer>{answer}</answer>"], reasoning_gym=[puzzle]) != [1]:
        return None
    return {"question": entry["question"].strip("\n"), "answer": answer, COLUMN: puzzle}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else float(value)  # NumPy's and SymPy's numbers


def _own_answer(task: str, entry: Entry) -> str:
    """Returns a right answer. Two tasks give none, so theirs is built from the metadata."""
    if task == "graph_color":
        return json.dumps(entry["metadata"]["possible_answer"])
    if task == "rubiks_cube":
        scramble = entry["metadata"]["scramble_moves"].split()
        return " ".join(turn[:-1] if turn.endswith("'") else f"{turn}'" for turn in reversed(scramble))
    return entry["answer"]


def _divides_exactly(entry: Entry) -> bool:
    """Whether the answer is exact. reasoning-gym rounds quotients down, which the question does not say."""
    return evaluate(entry["metadata"]["expression"])[0] == number(entry["answer"])


def _is_rounded_once(entry: Entry) -> bool:
    """Whether the answer is the exact value, rounded once.

    reasoning-gym rounds after every operation, which can change the last digits.
    """
    digits, expression = re.findall(r"(\d+) significant digits.*\n(.*)=", entry["question"])[0]
    exact = evaluate(expression)[0]
    rounded = Context(int(digits), ROUND_HALF_UP).divide(exact.numerator, exact.denominator)
    return rounded == number(entry["answer"])


def _filters_as_asked(entry: Entry) -> bool:
    """Whether the answer fits the numbers in the question.

    reasoning-gym compares the numbers before it rounds them for the question.
    """
    wording = r"(\w+) all numbers (\w+) than (\S+) in this list: (.*)"
    verb, side, limit, listed = re.findall(wording, entry["question"])[0]
    sign = 1 if side == "larger" else -1
    kept = [item for item in items(listed) if (sign * (number(item) - number(limit)) > 0) == (verb == "Keep")]
    return kept == items(entry["answer"])


def _names_the_right_relative(entry: Entry) -> bool:
    """Returns False for the four relations for which reasoning-gym looks at the wrong one of the two people."""
    return entry["answer"] not in ("mother-in-law", "father-in-law", "niece", "nephew")


def _hides_no_move(entry: Entry) -> bool:
    """Whether the puzzle is solvable, or else allows every knight's move.

    reasoning-gym makes some puzzles impossible by forbidding a move, which the question does not show.
    """
    board = entry["metadata"]["board"]
    moves = [(source, target) for source in board for target in board if is_knights_move(source, target)]
    return entry["metadata"]["is_possible"] or all(target in board[source] for source, target in moves)


_HAS_RIGHT_ANSWER: dict[str, Callable[[Entry], bool]] = {
    "basic_arithmetic": _divides_exactly,
    "decimal_arithmetic": _is_rounded_once,
    "family_relationships": _names_the_right_relative,
    "knight_swap": _hides_no_move,
    "number_filtering": _filters_as_asked,
}
