"""The bare gold answer in a dataset's answer or worked solution."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from reward_models import prose
from reward_models.backslashes import with_backslashes
from reward_models.equivalence.members import without_domain
from reward_models.extraction import extract_answer
from reward_models.notation import MAX_ANSWER_CHARACTERS, is_word, tidy
from reward_models.quantities import as_number
from reward_models.spellings import same_value

GOLD_COLUMNS = (
    "answer", "final_answer", "reward_model.ground_truth", "ground_truth", "label", "target", "gold",
    "expected_answer", "reference_answer", "correct_answer", "solution",
)  # fmt: skip

_PLAIN = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?", re.ASCII)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# Placeholders, a spreadsheet's error values, and fractions that a spreadsheet has turned into dates.
_NO_GOLD = re.compile(
    r"proof|not ?found|n/?a|nan|null|unknown|todo|[-?]*|#[a-z/0]+[!?]?"
    rf"|\d+-{_MONTH}(?:-\d+)?|{_MONTH}-\d+|\d\d?/\d\d?/\d{{4}}|\d{{4}}-\d\d-\d\d(?: [\d:]+)?",
    re.IGNORECASE,
)
_MAX_GOLD_WORDS = 5
_DOUBLED_BACKSLASH = re.compile(r"(?<!\\)\\\\(?=[a-zA-Z]{2}|[{}%])")
_STATED_RESULT = re.compile(r"\b(?:answer|solution|result)(?: is)?:? +(?!is\b)(\S.*)$", re.IGNORECASE)


def gold_answer(value: Any) -> str | None:
    """Returns the bare answer in a dataset's answer or worked solution, or None if there is none.

    A list must hold spellings of one answer. A list of different values gives None, since they may be alternatives or
    parts.
    """
    if isinstance(value, list):
        spellings = [gold_answer(each) for each in value]
        usable = sorted(filter(None, spellings), key=len)
        agree = usable and len(usable) == len(spellings) and all(same_value(each, usable[0]) for each in usable)
        return usable[0] if agree else None
    if isinstance(value, float | Decimal):
        exact = Decimal(str(value))
        return (
            format(exact.to_integral() if exact == exact.to_integral() else exact, "f") if exact.is_finite() else None
        )
    if not isinstance(value, str | int):
        return None
    text = _with_backslashes_repaired(str(value))
    _, hashes, tail = text.rpartition("####")
    if hashes and _PLAIN.fullmatch(tail.strip()):
        text = tail
    elif hashes or "\\boxed" in text or "\\fbox" in text or "<answer>" in text:
        parts = extract_answer(text[text.find("\\boxed") :] if text.count("\\boxed") == 1 else text).parts
        text = parts[-1] if parts and all(same_value(part, parts[-1]) for part in parts) else ", ".join(parts)
    elif " " in text:
        text = _stated_result(text) or text
    return _bare_gold(text.strip()) if len(text) <= MAX_ANSWER_CHARACTERS else None


def _with_backslashes_repaired(text: str) -> str:
    text = with_backslashes(text, in_maths="$" not in text)
    # In a matrix, two backslashes end a row.
    if "\\\\" in text and not re.search(r"(?<!\\)\\begin", text):
        text = text.replace("\\\\", "\\") if "\\\\begin" in text else _DOUBLED_BACKSLASH.sub(r"\\", text)
    return text


def _stated_result(solution: str) -> str | None:
    """Returns the formula on which a solution ends, as in "So the answer is 96", or None."""
    last = prose.sentences(solution[-prose.WINDOW :])[-1:]
    stated = _STATED_RESULT.search(last[0].strip()) if last else None
    result = stated[1].rstrip(". ").strip("*") if stated else ""
    if not result or not (prose.is_formula(result) or as_number(tidy(result))):
        return None
    named = re.fullmatch(r"[a-zA-Z] ?= ?(.+)", tidy(result))
    return named[1] if named and as_number(named[1]) else result


@lru_cache(maxsize=65_536)
def _bare_gold(text: str) -> str | None:
    if _PLAIN.fullmatch(text):
        return text.replace(",", "")
    if wrapped := re.fullmatch(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]", text, re.DOTALL):
        text = wrapped[wrapped.lastindex or 0].strip()
    tidied = tidy(text)
    # The words of a list such as "3 red beads, 4 blue beads" are counted for each member.
    members = re.split(r",(?= ?\d)|\b(?:or|and)\b(?= ?\S*[\d=<>])", without_domain(tidied)[0])
    words = max(sum(map(is_word, re.findall(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}", member))) for member in members)
    is_prose = words > _MAX_GOLD_WORDS or (
        words > 1 and re.match(r"[A-Z][a-z]+ [^$]*\$[^$]+\$|The answer is not ", text)
    )
    if is_prose or _NO_GOLD.fullmatch(tidied) or re.search("[\0-\b\v\f\x0e-\x1f]", text):
        return None
    # A gold that fails against its own boxed form, such as one with unbalanced braces, could never be earned.
    return text if extract_answer(f"\\boxed{{{text}}}").parts == (text,) else None
