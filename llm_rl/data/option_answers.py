"""Finding which option a row's answer means. It may be a letter, the option's text, or an index from 0 or from 1."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import combinations
from string import ascii_uppercase as LETTERS
from typing import Any, Literal

from llm_rl.config.schema import AnswerKind
from llm_rl.data.cells import decoded, is_empty
from llm_rl.data.options import Options, without_mark
from llm_rl.errors import InputError
from reward_models import grade

Kind = AnswerKind | Literal["label"]
"""A way to read an answer. "label" is the option's letter, or the number that the file gives it."""

_KINDS: tuple[Kind, ...] = ("label", "text", "index_from_0", "index_from_1")
_LABEL = re.compile(
    r"(?:(?:the )?(?:correct )?(?:option|choice|answer)(?: is)?[ _:]*|\$?\\(?:boxed|text|textbf)\{)?"
    r"\(?([a-z]|\d\d?)[).}$]{0,3}",
    re.IGNORECASE,
)
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:[ ,;]{0,2}[A-Z])+")
_INDEX = re.compile(r"(\d\d?)(?:\.0)?", re.ASCII)
_ENOUGH_ROWS = 1000
_NEARLY_ALL = 0.9


def is_letter(value: Any) -> bool:
    """Whether the value is just an option's letter, as in "B", "(b)" or "The answer is B"."""
    label = _LABEL.fullmatch(value.strip()) if isinstance(value, str) else None
    return label is not None and label[1].isalpha()


def ways_to_read(answer: Any, options: Options) -> set[Kind]:
    """Returns the ways of reading the answer under which it names one of the options."""
    return {kind for kind in _KINDS if _places(answer, options, kind)}


def chosen_options(answer: Any, gold: str | None, options: Options, kind: Kind) -> list[int]:
    """Returns the indices of the options that `answer` names. `gold` is the bare answer extracted from it, if any.

    If it cannot be read as `kind`, it is tried as a letter, as an option's text, and then as an equal value.
    """
    if (places := _places(answer, options, kind)) or (kind.startswith("index") and _INDEX.fullmatch(str(answer))):
        return places
    readings = (_places(value, options, each) for value in (answer, gold) for each in ("label", "text"))
    if (places := next(filter(None, readings), [])) or gold is None or is_letter(gold):
        return places
    equal = [place for place, text in enumerate(options.texts) if grade(f"\\boxed{{{text}}}", gold).reward]
    return equal if len(equal) == 1 else []


def answer_kind(rows: Iterable[tuple[Any, Options]], source: str, column: str) -> Kind:
    """Takes rows' answers with their options, and returns the way of reading them that fits the most rows.

    Raises InputError if two ways fit equally well and choose different options.
    """
    fits: Counter[Kind] = Counter()
    conflicts: dict[tuple[Kind, Kind], Any] = {}
    count = 0
    best = list[Kind]()
    for answer, options in rows:
        if is_empty(answer):
            continue
        count += 1
        readings = {kind: places for kind in _KINDS if (places := _places(answer, options, kind))}
        fits.update(readings.keys())
        for one, other in combinations(readings, 2):
            if readings[one] != readings[other]:
                conflicts.setdefault((one, other), answer)
        best = _best_fitting(fits, count)
        if count >= _ENOUGH_ROWS and len(best) == 1:
            break
    for pair in combinations(best, 2):
        if pair in conflicts:
            raise InputError(
                f"{source}: an answer such as {conflicts[pair]!r} in '{column}' could mean more than one of its "
                f"options. Say what the answers are: set data.answer_kind to {' or '.join(best)}."
            )
    return best[0] if best else "label"


def _best_fitting(fits: Counter[Kind], count: int) -> list[Kind]:
    # Some numeric answers look like indices by chance, so an index reading must fit nearly all rows.
    plausible = [kind for kind in _KINDS if fits[kind] >= (_NEARLY_ALL * count if kind.startswith("index") else 1)]
    best = [kind for kind in plausible if fits[kind] == max(fits[other] for other in plausible)]
    return ["label"] if "label" in best else best


def _places(answer: Any, options: Options, kind: Kind) -> list[int]:
    """Returns the indices of the options that the answer names when it is read as `kind`. It may name several."""
    if (place := _place(answer, options, kind)) is not None:
        return [place]
    answers = decoded(answer)
    if kind == "label" and isinstance(answer, str) and _SEVERAL_LETTERS.fullmatch(answer.strip()):
        answers = re.findall("[A-Z]", answer)
        if answers != sorted(set(answers)):  # a word, such as DNA
            return []
    places = [_place(each, options, kind) for each in answers] if isinstance(answers, list) else []
    return [] if None in places else sorted({place for place in places if place is not None})


def _place(answer: Any, options: Options, kind: Kind) -> int | None:
    if not isinstance(answer, str | int | float):
        return None
    text = str(answer).strip(" \n")
    if kind == "label":
        if match := _LABEL.fullmatch(text):
            labels = options.labels if match[1].upper() in options.labels else list(LETTERS[: len(options.texts)])
            return labels.index(match[1].upper()) if match[1].upper() in labels else None
        marked = (without_mark(text, letter) for letter in LETTERS)  # as in "B. 23"
        return next((i for i, pair in enumerate(zip(marked, options.texts, strict=False)) if pair[0] == pair[1]), None)
    if kind == "text":
        if text in options.texts:
            return options.texts.index(text)
        loose = [_loosely(option) for option in options.texts]
        return loose.index(_loosely(text)) if loose.count(_loosely(text)) == 1 else None
    place = int(index[1]) - (kind == "index_from_1") if (index := _INDEX.fullmatch(text)) else -1
    return place if 0 <= place < len(options.texts) else None


def _loosely(text: str) -> str:
    """Returns the text in lower case, without spaces, surrounding dollar signs, a full stop or a trailing .0."""
    return "".join(text.casefold().split()).removesuffix(".").strip("$").removesuffix(".0")
