"""Changes one digit, sign or letter of real gold answers, or removes one part, and counts what the math reward accepts.

    .venv/bin/python -m benchmarks.mutations PROBLEMS.jsonl

Rows have `answer`, and `problem` or `question`. It prints every accepted mutation, so that each can be judged.
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

from reward_models import gold_answer, grade
from reward_models.equivalence.comparison import TOO_COSTLY
from reward_models.notation import split_outside_brackets

# LaTeX commands and environments match as whole tokens, because changing one of their letters gives no valid answer.
_TOKEN = re.compile(r"\\(?:begin|end)\{\w+\}(?:\{[lcr|]+\})?|\\[a-zA-Z]+|\\.|.", re.DOTALL)
_OPPOSITES = {
    "+": "-", "-": "+", "<": ">", ">": "<", r"\le": "<", r"\leq": "<", r"\ge": ">", r"\geq": ">", r"\pm": "+",
    r"\cup": r"\cap", r"\sin": r"\cos", r"\cos": r"\sin", r"\tan": r"\cot", r"\cot": r"\tan", r"\pi": "",
    r"\sqrt": "", r"\infty": "9",
}  # fmt: skip


def mutations(answer: str) -> Iterator[str]:
    """Yields answers that differ from this one in one digit, sign or letter, or lack a member, term or last letter."""
    for token in _TOKEN.finditer(answer):
        text = token[0]
        changed = []
        if text.isdigit():
            changed = [str((int(text) + step) % 10) for step in (1, 5)]
        elif len(text) == 1 and text.isascii() and text.isalpha():
            changed = [{"z": "w", "Z": "W"}.get(text) or chr(ord(text) + 1)]
        elif text in _OPPOSITES:
            changed = [_OPPOSITES[text]]
        yield from (answer[: token.start()] + new + answer[token.end() :] for new in changed)
    yield f"-({answer})" if re.search(r"\w *[-+]", answer) else f"-{answer}"
    bracketed = re.fullmatch(r"((?:\\left)?\\?[(\[{])(.*?)((?:\\right)?\\?[)\]}])", answer, re.DOTALL)
    opening, content, closing = bracketed.groups() if bracketed else ("", answer, "")
    pieces = split_outside_brackets(content, r"(?<!\\),(?!\\!)|\bor\b|\\cup|(?<=[\w})]) *[-+]")
    for index in range(0, len(pieces) if len(pieces) > 1 else 0, 2):
        yield opening + " ".join(pieces[: index - 1] + pieces[index + 1 :] if index else pieces[2:]) + closing
    if last_letter := re.search(r"(?<=[\d}) ])[a-z]$", answer):
        yield answer[: last_letter.start()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    rows = [json.loads(line) for line in parser.parse_args().problems.read_bytes().splitlines()]
    counts = {"mutations": 0, "accepted": 0, "too_costly": 0}
    start = time.process_time()
    for row in rows:
        gold = gold_answer(row["answer"])
        question = row.get("problem") or row["question"]
        for mutation in mutations(gold) if gold else ():
            verdict = grade(rf"\boxed{{{mutation}}}", gold, question=question)
            counts["mutations"] += 1
            counts["accepted"] += verdict.reward == 1
            counts["too_costly"] += verdict.reason.startswith(TOO_COSTLY)
            if verdict.reward == 1:
                print(json.dumps({"gold": gold, "accepted": mutation}))
    print(json.dumps(counts | {"seconds": round(time.process_time() - start, 1)}))


if __name__ == "__main__":
    main()
