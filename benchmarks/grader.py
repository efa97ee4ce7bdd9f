"""Compares the math reward with math-verify alone, for verdicts and for speed.

    .venv/bin/python -m benchmarks.grader CASES.jsonl [--rows N]

Rows have `completion`, `answer` and `correct`. Each side runs in a fresh process, so every cache is cold.
Imports are not timed, but starting our worker processes is.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.isolation import in_fresh_process


def _ours() -> Callable[[str, str], bool]:
    from reward_models import grade

    return lambda reply, gold: grade(reply, gold).reward == 1


def _math_verify() -> Callable[[str, str], bool]:
    from math_verify import parse, verify

    return lambda reply, gold: verify(parse(f"${gold}$"), parse(reply))


def measure(make_grader: Callable[[], Callable[[str, str], bool]], rows: list[dict[str, Any]]) -> tuple[float, int]:
    grader, start = make_grader(), time.perf_counter()
    misjudged = sum(grader(row["completion"], row["answer"]) != row["correct"] for row in rows)
    return time.perf_counter() - start, misjudged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--rows", type=int, help="use only the first N")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.cases.read_bytes().splitlines()][: arguments.rows]
    sides = {"llm-rl": _ours, "math-verify": _math_verify}
    rounds = [{name: in_fresh_process(partial(measure, side, rows)) for name, side in sides.items()} for _ in range(3)]
    for name in sides:
        seconds = statistics.median(results[name][0] for results in rounds)
        print(f"{name}: {len(rows) / seconds:.0f} rows a second, {rounds[0][name][1]} of {len(rows)} misjudged")


if __name__ == "__main__":
    main()
