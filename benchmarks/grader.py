"""Compares the math reward with math-verify alone, for verdicts and for speed.

    .venv/bin/python -m benchmarks.grader CASES.jsonl [--rows N]

Rows have `completion`, `answer`, `correct` and optionally `prompt`.
Each side runs in a fresh process, so every cache is cold. Imports are not timed.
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

type Grader = Callable[[dict[str, Any]], bool]


def _ours() -> Grader:
    import mpmath  # noqa: F401  # otherwise the reward imports it while it is being timed

    from reward_models import grade

    return lambda row: grade(row["completion"], row["answer"], question=row.get("prompt", "")).reward == 1


def _math_verify() -> Grader:
    from math_verify import parse, verify

    return lambda row: verify(parse(f"${row['answer']}$"), parse(row["completion"]))


def measure(make_grader: Callable[[], Grader], rows: list[dict[str, Any]]) -> tuple[float, int, int]:
    """Returns the seconds taken, the number of right answers missed, and the number of wrong ones rewarded."""
    grader = make_grader()
    start = time.perf_counter()
    misjudged = [row["correct"] for row in rows if grader(row) != row["correct"]]
    return time.perf_counter() - start, misjudged.count(True), misjudged.count(False)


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
        _, missed, rewarded = rounds[0][name]
        print(f"{name}: {len(rows) / seconds:.0f} rows a second, {missed} right missed, {rewarded} wrong rewarded")


if __name__ == "__main__":
    main()
