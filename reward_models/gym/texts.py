"""Checks of answers that are words, sentences or lists of them."""

import csv
import re
from functools import cache
from importlib import metadata
from itertools import pairwise

from reward_models.gym.reading import Puzzle, Unreadable, from_json, items, mapping, matched, rows, strings


def same_text(answer: str, puzzle: Puzzle) -> bool:
    return answer.split() == puzzle["answer"].split()


def same_in_any_case(answer: str, puzzle: Puzzle) -> bool:
    return answer.lower().split() == puzzle["answer"].lower().split()


def same_list(answer: str, puzzle: Puzzle) -> bool:
    return items(answer) == items(puzzle["answer"])


def same_grid(answer: str, puzzle: Puzzle) -> bool:
    return rows(answer) == rows(puzzle["answer"])


def same_duration(answer: str, puzzle: Puzzle) -> bool:
    given, own = (re.sub(r"\bday\b", "days", text).replace(",", " ").split() for text in (answer, puzzle["answer"]))
    return given == own


def same_groups(answer: str, puzzle: Puzzle) -> bool:
    """Whether the answer has the right groups of words.

    The groups may come in any order, and so may the words within a group.
    """
    return sorted(map(sorted, _lists(answer))) == sorted(map(sorted, _lists(puzzle["answer"])))


def same_partitions(answer: str, puzzle: Puzzle) -> bool:
    return sorted(_lists(answer)) == sorted(_lists(puzzle["answer"]))


def same_roles(answer: str, puzzle: Puzzle) -> bool:
    return _roles(answer) == _roles(puzzle["answer"])


def is_palindrome(answer: str, puzzle: Puzzle) -> bool:
    word = answer.lower()
    return word == word[::-1] and sorted(word) == sorted(puzzle["letters"])


def is_word_ladder(answer: str, puzzle: Puzzle) -> bool:
    words = items(answer.upper())
    return (
        words[:1] + words[-1:] == [puzzle["start_word"], puzzle["end_word"]]
        and all(len(word) == len(words[0]) and word in _dictionary() for word in words)
        and all(sum(a != b for a, b in zip(one, other, strict=True)) == 1 for one, other in pairwise(words))
    )


def _lists(text: str) -> list[list[str]]:
    if not isinstance(lists := from_json(text), list):
        raise Unreadable
    return [strings(inner) for inner in lists]


def _roles(text: str) -> dict[str, str]:
    """Returns each person's role, from a text such as "Ada is a knight, and Bo is a knave"."""
    claims = re.split(r"(?:[,.;] |\n)(?:and )?| and ", text.lower().removesuffix("."))
    found = [matched(r"(\w+) is an? (\w+)[,.;]?", claim.strip()) for claim in claims]
    return mapping([(claim[1], claim[2]) for claim in found])


@cache
def _dictionary() -> frozenset[str]:
    """Returns the words from which reasoning-gym builds its ladders.

    They are read from its file, because importing the package takes seconds.
    """
    path = metadata.distribution("reasoning-gym").locate_file("reasoning_gym/data/words.csv")
    _, *table = csv.reader(path.read_text(encoding="utf-8").splitlines())
    return frozenset(word.upper() for row in table for word in row)
