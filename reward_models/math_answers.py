"""The math reward: 1 where a reply's final answer equals the gold answer, else 0."""

import re
import threading
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

_TIMEOUT_SECONDS = 5
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3}){1,100}|\d{1,300})(?:\.\d{1,300})?", re.ASCII)
_UNWORKED = re.compile(r"[\d)]\s*(?:[-+*x\u00d7]|\\times|\\cdot)(?!\s*10\s*\^)\s*\(?\d")


def math_reward(
    completions: Sequence[Any], answer: Sequence[Any], truncated: Sequence[bool] | None = None, **_: Any
) -> list[float | None]:
    """Completions are texts or conversations. The score is None where the gold answer is unusable."""
    scores: list[float | None] = []
    for completion, value, cut_off in zip(completions, answer, truncated or [False] * len(answer), strict=True):
        reply = completion if isinstance(completion, str) else completion[-1]["content"]
        gold = gold_answer(value)
        scores.append(None if gold is None else float(is_correct(reply, gold, cut_off)))
    return scores


def gold_answer(value: Any) -> str | None:
    """The bare answer in a dataset's answer or worked solution, or None if math-verify cannot read one."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        return None
    text = format(Decimal(repr(value)), "f") if isinstance(value, float) else str(value)
    text = text.rpartition("####")[2] if "####" in text else _last_box(text) or text
    text = text.strip().strip("$").strip()
    if _NUMBER.fullmatch(text):
        return text.replace(",", "")
    return text if text and any(not isinstance(reading, str) for reading in _parse(_boxed(text))) else None


def is_correct(reply: str, gold: str, truncated: bool = False) -> bool:
    """Reasoning blocks do not count, and a reply that was cut off counts only for an answer that it had boxed."""
    reply = reply.rpartition("</think>")[2].partition("<think>")[0]
    box = _last_box(reply)
    if box is None and truncated:
        return False
    if box is not None and _NUMBER.fullmatch(box) and _NUMBER.fullmatch(gold):
        return Fraction(box.replace(",", "")) == Fraction(gold.replace(",", ""))
    readings = _parse(reply if box is None else _boxed(box))
    # math-verify would work out "16 + 47" itself, and so reward a reply that only repeats the question.
    written = [reading.rpartition("=")[2] for reading in readings if isinstance(reading, str)]
    if _NUMBER.fullmatch(gold) and any(map(_UNWORKED.search, written)):
        return False
    from math_verify import verify

    return verify(_parse(_boxed(gold)), readings, timeout_seconds=_timeout())


def _boxed(text: str) -> str:
    return f"$\\boxed{{{text}}}$"


def _last_box(text: str) -> str | None:
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if opening else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip()
    return None


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_timeout())


def _timeout() -> int | None:
    # math-verify's time limit is a signal, which only the main thread may set.
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
