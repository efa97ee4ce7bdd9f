"""Built-in problems such as "What is 16 + 47?", for trying the trainer without a download."""

import itertools
import operator
import random
from typing import Any

SPLITS = ("train", "test")

_OPERATIONS = {"+": (operator.add, 99), "-": (operator.sub, 99), "*": (operator.mul, 20)}
_TEST_SHARE = 0.2
_PER_OPERATION = {"train": 1000, "test": 100}


def arithmetic_rows(split: str) -> list[dict[str, Any]]:
    """Returns the split's rows, the same on every call. A pair of numbers, in either order, is in only one split."""
    shuffler = random.Random(0)
    rows = []
    for symbol, (operation, largest) in _OPERATIONS.items():
        pairs = list(itertools.combinations(range(2, largest + 1), 2))
        shuffler.shuffle(pairs)
        cut = int(len(pairs) * _TEST_SHARE)
        pairs = pairs[:cut] if split == "test" else pairs[cut:]
        problems = [(large, small) for small, large in pairs] + ([] if symbol == "-" else pairs)
        random.Random(1).shuffle(problems)
        rows += [
            {"prompt": f"What is {left} {symbol} {right}?", "answer": str(operation(left, right))}
            for left, right in problems[: _PER_OPERATION[split]]
        ]
    shuffler.shuffle(rows)
    return rows
