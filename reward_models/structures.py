"""Answers with several members, rewritten into the notation of the gold answer."""

import re

_SIGN = r"\s*(<=?|>=?|\\[lg]eq?(?![a-z]))\s*"
_SIDE = r"([^<>=]+?)"
_BETWEEN = re.compile(rf"{_SIDE}{_SIGN}[a-z]{_SIGN}{_SIDE}")
_BEYOND = re.compile(rf"[a-z]{_SIGN}{_SIDE}")
_SET_BUILDER = re.compile(r"\\\{\s*[a-z](?:\s*\\in\s*\\mathbb\{R\})?\s*(?:\\mid|[|:])\s*(.+?)\s*\\\}")


def without_set_builder(answer: str) -> str:
    match = _SET_BUILDER.fullmatch(answer)
    return match[1] if match else answer


def as_tuple(members: list[str]) -> str | None:
    """(2, 3) for x = 2, y = 3."""
    pairs = [re.fullmatch(r"([a-zA-Z](?:_\{?\w\}?)?)\s*=\s*([^=]+)", member) for member in members]
    values = {pair[1]: pair[2] for pair in pairs if pair}
    return f"({', '.join(values[name] for name in sorted(values))})" if len(values) == len(members) > 1 else None


def as_union(members: list[str]) -> str | None:
    """Intervals for inequalities such as x < -2, x > 6."""
    intervals = [_interval(member) for member in members]
    return r" \cup ".join(filter(None, intervals)) if intervals and all(intervals) else None


def _interval(inequality: str) -> str | None:
    if match := _BEYOND.fullmatch(inequality):
        sign, bound = match.groups()
        return rf"(-\infty, {bound}{')]'[_closed(sign)]}" if _less(sign) else rf"{'(['[_closed(sign)]}{bound}, \infty)"
    if (match := _BETWEEN.fullmatch(inequality)) and _less(match[2]) and _less(match[3]):
        return f"{'(['[_closed(match[2])]}{match[1]}, {match[4]}{')]'[_closed(match[3])]}"
    return None


def _less(sign: str) -> bool:
    return sign.startswith(("<", r"\l"))


def _closed(sign: str) -> bool:
    return sign not in ("<", ">")
