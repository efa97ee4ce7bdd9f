"""The process that generates a source's rows. It prints them as JSON Lines, or exits 2 after printing what is wrong.

Some generators depend on the hash seed or on global random state, print, or change the decimal context. In a
process of their own they give the same rows every time, and leave the trainer's state alone.
"""

import dataclasses
import difflib
import hashlib
import itertools
import json
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llm_rl.data.gym.entries import as_row
from llm_rl.errors import InputError, briefly

SECONDS_PER_PROBLEM = 120
_TEST_ONE_IN = 5
_BATCH = 500  # a fixed size, because some tasks' problems depend on how many are asked for
_PATIENCE = 300  # after this many draws in a row without a new problem, the task has run out


def generate(
    task: str, options: dict[str, Any], split: str, size: int, seed: int, on_draw: Callable[[], object] = lambda: None
) -> Iterator[dict[str, str]]:
    """Yields up to `size` distinct problems, and calls `on_draw` before each attempt.

    A hash of the question decides its split, so the splits never overlap, whatever the seed and the options.
    """
    seen: set[int] = set()
    misses = 0
    cause = f"none of those drawn belongs to the {split} split"
    for dataset, index in _draws(task, options, seed):
        if len(seen) == size or misses == _PATIENCE:
            break
        on_draw()
        misses += 1
        try:
            entry = dataset[index]
            key = _hash(" ".join(entry["question"].split()))
            if key in seen or (key % _TEST_ONE_IN == 0) != (split == "test"):
                continue
            row = as_row(task, entry)
        except Exception as error:  # generators fail on some draws, with exceptions of any type
            cause = f"{type(error).__name__}: {briefly(error)}"
            continue
        if row is None:
            cause = "their own answers do not pass the task's check"
            continue
        seen.add(key)
        misses = 0
        yield row
    if not seen:
        raise InputError(f"it gives no usable problem ({cause}). Change its options")


def _draws(task: str, options: dict[str, Any], seed: int) -> Iterator[tuple[Any, int]]:
    """Yields a reasoning-gym dataset and an index into it, without end."""
    from reasoning_gym.factory import DATASETS

    if task not in DATASETS:
        raise InputError("the installed reasoning-gym lacks this task. Install the reasoning-gym extra again")
    dataset_class, config_class = DATASETS[task]
    settings = _typed(options, config_class)
    if task == "number_sequence":
        _stop_runaway_sequences()
    for batch in itertools.count():
        # reasoning-gym seeds a problem with seed + index, so seeds that are close would share most problems.
        batch_seed = _hash(f"{seed} {batch}") % 2**31
        random.seed(batch_seed)
        try:
            config = config_class(**settings, seed=batch_seed, size=_BATCH)
            getattr(config, "validate", lambda: None)()
            dataset = dataset_class(config=config)
        except Exception as error:  # most are assertions
            raise InputError(f"reasoning-gym rejects its options: {briefly(error).rstrip('.')}") from None
        yield from ((dataset, index) for index in range(_BATCH))


@cache
def _stop_runaway_sequences() -> None:
    """A rule that squares several times takes minutes and gigabytes, only to be rejected for terms over 1,000.

    An OverflowError makes the generator reject it at once, so the problems stay the same.
    """
    from reasoning_gym.cognition.number_sequences import PatternRule

    apply = PatternRule.apply

    def bounded(rule: Any, sequence: list[int], position: int) -> int:
        if abs(sequence[position]) > 1000:
            raise OverflowError
        return apply(rule, sequence, position)

    PatternRule.apply = bounded


def _typed(options: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """Returns the options converted to the types of the task's configuration class."""
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(config_class)}
    typed = {}
    for name, value in options.items():
        if name not in types:
            (nearest,) = difflib.get_close_matches(name, types, n=1, cutoff=0)
            raise InputError(f"there is no option '{name}'. Did you mean {nearest}? The options: {', '.join(types)}")
        try:
            # reasoning-gym writes tuple[str] for tuples of any length.
            typed[name] = TypeAdapter(tuple if types[name] == tuple[str] else types[name]).validate_python(value)
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].replace("Input should", "must")
            raise InputError(f"the option {name} {wanted} (got {value!r})") from None
    return typed


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def main() -> int:
    """Reads the arguments of `generate` as JSON from standard input. Returns the exit status."""
    results = sys.stdout
    # Options that no problem can meet make some generators search for ever. The alarm then ends this process.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(SECONDS_PER_PROBLEM)
    try:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            for row in generate(**json.load(sys.stdin), on_draw=lambda: signal.alarm(SECONDS_PER_PROBLEM)):
                print(json.dumps(row), file=results, flush=True)
    except InputError as error:
        print(error, file=results)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
