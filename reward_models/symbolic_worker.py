"""Compares expressions with math-verify, one JSON line at a time. symbolic.py runs this file as a program.

The parent only imports and forks. When the kernel ends a child for using up its processor time, the next one is
ready at once. Processor time, unlike the clock, does not run while a request waits or the machine is busy.
"""

import json
import logging
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

from math_verify import parse, verify

SECONDS = 1.0
MEMORY_BYTES = 1 << 30


def _read(text: str) -> list[Any]:
    return parse(f"$\\boxed{{{text}}}$", parsing_timeout=None, extraction_mode="first_match")


def _equal(gold: str, answer: str) -> bool:
    expected, given = _read(gold), _read(answer)
    if not verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    # math-verify rounds, and so takes any two tiny numbers for equal.
    with suppress(TypeError, AttributeError, ValueError):
        one, other = (side[0].doit().evalf(30) for side in (expected, given))
        if one.is_number and other.is_number and one.is_finite and abs(one) < 0.01:
            return bool(abs(one - other) <= 1e-6 * abs(one) or abs(one - other) < 1e-100)
    return True


def _serve() -> None:
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        equal = _equal(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(equal), flush=True)


def main() -> None:
    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _equal(r"\frac{\sqrt{2}}{2}x", "(x+1)^{2}")  # builds the parser's tables and sympy's lazy imports, off the clock
    while os.fork():
        if os.wait()[1] == 0:
            return
        print(json.dumps(None), flush=True)
    status = 1
    try:
        _serve()
        status = 0
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
