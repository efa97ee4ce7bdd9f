"""Variables whose letter is the writer's own choice: a function's argument, a constant, the k of k*pi."""

import re
from collections.abc import Iterator
from itertools import permutations

from reward_models.equivalence.expressions import renamed, variables_in
from reward_models.equivalence.task import Task

_MAX_RENAMED = 4
_ARGUMENT = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]'?(?:\^\{-1\})? ?\( ?([a-z]) ?\) ?(?:=|,[^=]*\) ?=)|\b[a-zA-Z]_\{?([kmn])\}? ?=")
_CONSTANT = re.compile(r"[cC](?:_\d)?")
_INTEGERS = set("kmnlj")


def renamings(given: str, gold: str, task: Task) -> Iterator[str]:
    """The answer with its freely chosen letters changed to the gold answer's, in each way that is possible."""
    used, expected = variables_in(given), variables_in(gold)
    argument, gold_argument = _argument(given), _argument(gold)
    if argument and gold_argument and argument != gold_argument and gold_argument not in used:
        given = renamed(given, {argument: gold_argument})
        used = variables_in(given)
        yield given
    named = task.variables | set(re.findall(r"([a-zA-Z])\S{0,4} ?(?:\([a-z]\) ?)?=", f"{given} {gold}")) | set("xyz")
    free = {name for name in expected - named if _is_arbitrary(name, gold, task)}
    chosen = (used - expected - named) | (used & free)
    if not task.question:  # then any other letter may have a meaning of its own
        chosen = {name for name in chosen if name in _INTEGERS or re.fullmatch(r"[cCK](?:_\d)?", name)}
    if len(chosen) == len(free) <= _MAX_RENAMED:
        for order in permutations(sorted(free)):
            if list(order) != sorted(chosen):
                yield renamed(given, dict(zip(sorted(chosen), order, strict=True)))


def _argument(answer: str) -> str | None:
    definition = _ARGUMENT.search(answer)
    return definition and (definition[1] or definition[2])


def _is_arbitrary(name: str, gold: str, task: Task) -> bool:
    if name == _argument(gold):
        return False
    if _CONSTANT.fullmatch(name):
        return bool(variables_in(gold) & {*"xytn", r"\theta"})
    if name in _INTEGERS and re.search(rf"{name} ?\\pi|\\pi ?{name}(?![a-z^])|{name}(?: ?\\cdot)? ?(?:180|360)|0\^\\circ ?{name}", gold):
        return True
    return bool(task.mentions(r"(?:find|determine) all (?:\w+ )?(?:functions|polynomials)") and _argument(gold))
