"""Variables whose letter is the writer's own choice: a function's argument, a constant, the k of k*pi."""

import re
from collections.abc import Iterator
from itertools import permutations

from reward_models.equivalence.expressions import renamed, variables_in
from reward_models.equivalence.task import Task

_MAX_RENAMED = 4
_ARGUMENT = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]'?(?:\^\{-1\})? ?\( ?([a-z]) ?\) ?(?:=|,[^=]*\) ?=)")
_CONSTANT = re.compile(r"[cC](?:_\d)?")
_INTEGERS = set("kmn")
_CONSTANTS = [["c"], ["C"], ["K"], ["k"], list("ABCD"), *([f"{letter}_{n}" for n in "1234"] for letter in "cC")]
"""The usual names of arbitrary constants. An answer with two constants uses the first two of a row."""


def renamings(given: str, gold: str, task: Task) -> Iterator[str]:
    """Yields the answer with its freely chosen letters changed to the gold answer's, in each possible way."""
    used, expected = variables_in(given), variables_in(gold)
    argument, gold_argument = _argument(given), _argument(gold)
    if argument and gold_argument and argument != gold_argument and gold_argument not in used:
        given = renamed(given, {argument: gold_argument})
        used = variables_in(given)
        yield given
    elif gold_argument and "=" not in given and used - expected == {"x"} and gold_argument not in used:
        yield renamed(given, {"x": gold_argument})
    named = task.variables | set(re.findall(r"([a-zA-Z])\S{0,4} ?(?:\([a-z]\) ?)?=", f"{given} {gold}")) | set("xyz")
    free = {name for name in expected - named if _is_arbitrary(name, gold, task)}
    chosen = (used - expected - named) | (used & free)
    is_usual = chosen <= _INTEGERS if free <= _INTEGERS else any(chosen == set(row[: len(free)]) for row in _CONSTANTS)
    if len(chosen) == len(free) <= _MAX_RENAMED and (is_usual or _asks_for_all_functions(task)):
        for order in permutations(sorted(free)):
            if list(order) != sorted(chosen):
                yield renamed(given, dict(zip(sorted(chosen), order, strict=True)))


def _argument(answer: str) -> str | None:
    definition = _ARGUMENT.search(answer)
    return definition and definition[1]


def _is_arbitrary(name: str, gold: str, task: Task) -> bool:
    if name == _argument(gold):
        return False
    if _CONSTANT.fullmatch(name):
        return bool(variables_in(gold) & {*"xytn", r"\theta"})
    if name in _INTEGERS and re.search(
        rf"{name} ?\\pi|\\pi ?{name}(?![a-z^])|{name}(?: ?\\cdot)? ?(?:180|360)|0\^\\circ ?{name}", gold
    ):
        return True
    return _asks_for_all_functions(task) and bool(_argument(gold))


def _asks_for_all_functions(task: Task) -> bool:
    """Returns whether the question asks for all functions or polynomials with some property.

    In the answer to such a question, any letter that the question does not use is a free constant.
    """
    return task.mentions(r"(?:find|determine) all (?:\w+ )?(?:functions|polynomials)")
