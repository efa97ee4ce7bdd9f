"""The math reward: 1 where a reply's one final answer equals the gold answer, else 0."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from reward_models.comparison import TOO_COSTLY, mismatch, same_value
from reward_models.extraction import Format, extract_answer
from reward_models.functions import RewardError, text_of
from reward_models.notation import MAX_ANSWER_CHARACTERS, tidy

_PLAIN = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?", re.ASCII)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# Placeholders, a spreadsheet's error values, and fractions that a spreadsheet has turned into dates.
_NO_GOLD = re.compile(
    r"proof|not ?found|n/?a|nan|null|unknown|todo|[-?]*|#[a-z/0]+[!?]?"
    rf"|\d+-{_MONTH}(?:-\d+)?|{_MONTH}-\d+|\d\d?/\d\d?/\d{{4}}|\d{{4}}-\d\d-\d\d(?: [\d:]+)?",
    re.IGNORECASE,
)
_MAX_GOLD_WORDS = 5
GOLD_COLUMNS = (
    "answer", "final_answer", "reward_model.ground_truth", "ground_truth", "label", "target", "gold",
    "expected_answer", "reference_answer", "correct_answer", "solution",
)  # fmt: skip
_MAX_QUESTION_CHARACTERS = 4000


@dataclass(frozen=True, slots=True)
class Verdict:
    reward: float | None
    """None where the gold answer is unusable."""
    extracted: str | None
    reason: str


def grade(
    reply: str, answer: Any, truncated: bool = False, format: Format | None = None, question: str = ""
) -> Verdict:
    """`answer` is a dataset's answer or worked solution. Given the `question`, more of its echoes are caught."""
    question = question[-_MAX_QUESTION_CHARACTERS:]
    found, gold = extract_answer(reply, truncated, format, question), gold_answer(answer)
    extracted = ", ".join(found.parts) or None
    if gold is None:
        return Verdict(None, extracted, "unusable gold answer")
    if not found.parts:
        return Verdict(0.0, None, found.source)
    objection = mismatch(found.parts, gold, question)
    return Verdict(float(objection is None), extracted, f"{objection or 'correct'} ({found.source})")


def gold_answer(value: Any) -> str | None:
    """The bare answer in a dataset's answer or worked solution, or None if there is none."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float | Decimal):
        exact = Decimal(str(value))
        return (
            format(exact.to_integral() if exact == exact.to_integral() else exact, "f") if exact.is_finite() else None
        )
    if not isinstance(value, str | int):
        return None
    text = str(value)
    _, hashes, tail = text.rpartition("####")
    if hashes and _PLAIN.fullmatch(tail.strip()):
        text = tail
    elif hashes or "\\boxed" in text or "\\fbox" in text or "<answer>" in text:
        parts = extract_answer(text[text.find("\\boxed") :] if text.count("\\boxed") == 1 else text).parts
        text = parts[-1] if parts and all(same_value(part, parts[-1]) for part in parts) else ", ".join(parts)
    return _bare_gold(text.strip()) if len(text) <= MAX_ANSWER_CHARACTERS else None


@lru_cache(maxsize=65_536)
def _bare_gold(text: str) -> str | None:
    if _PLAIN.fullmatch(text):
        return text.replace(",", "")
    if wrapped := re.fullmatch(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]", text, re.DOTALL):
        text = wrapped[wrapped.lastindex or 0].strip()
    tidied = tidy(text)
    words = len(re.findall(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}", tidied))
    is_prose = words > _MAX_GOLD_WORDS or (words > 1 and re.match(r"[A-Z][a-z]+ [^$]*\$[^$]+\$", text))
    if is_prose or _NO_GOLD.fullmatch(tidied):
        return None
    # A gold that fails against its own boxed form, such as one with unbalanced braces, could never be earned.
    return text if extract_answer(f"\\boxed{{{text}}}").parts == (text,) else None


class MathReward:
    """A reward function in TRL's convention. With `format`, an answer given in any other way earns nothing."""

    def __init__(self, format: Format | None = None) -> None:
        self.__name__, self.format = "math", format

    def __call__(
        self,
        completions: Sequence[Any],
        prompts: Sequence[Any] | None = None,
        truncated: Sequence[bool] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        named = {name.lower(): values for name, values in columns.items()}
        if "reward_model" in named:
            named["reward_model.ground_truth"] = [entry["ground_truth"] for entry in named["reward_model"]]
        answers = next((named[name] for name in GOLD_COLUMNS if name in named), None)
        if answers is None:
            raise RewardError(f"The math reward needs one of these columns: {', '.join(GOLD_COLUMNS)}.")
        count = len(completions)
        rows = zip(completions, answers, truncated or [False] * count, prompts or [""] * count, strict=True)
        verdicts = [grade(text_of(reply), gold, cut, self.format, text_of(prompt)) for reply, gold, cut, prompt in rows]
        if log_extra:
            log_extra("extracted", [verdict.extracted for verdict in verdicts])
            log_extra("reason", [verdict.reason for verdict in verdicts])
        if log_metric and verdicts:
            log_metric("grader_timeouts", sum(verdict.reason.startswith(TOO_COSTLY) for verdict in verdicts) / count)
        return [verdict.reward for verdict in verdicts]


math_reward = MathReward()
