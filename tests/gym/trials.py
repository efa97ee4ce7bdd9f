"""Replies to try on generated rows, and a watch on what is compiled meanwhile.

Run as a script, it tries them on many rows of every task: python -m tests.gym.trials ROWS
"""

import decimal
import io
import json
import random
import re
import string
import sys
from collections import Counter
from contextlib import contextmanager, redirect_stdout

from llm_rl.data.gym.worker import generate
from reward_models import ReasoningGymReward
from reward_models.gym.tasks import TASKS

# Their default problems take from a tenth of a second to several seconds each.
EASIER = {
    "futoshiki": {"max_board_size": 4},
    "knight_swap": {"min_pieces": 1, "min_steps": 2},
    "sokoban": {"max_w": 6, "max_h": 6, "min_boxes": 1, "max_boxes": 2},
    "zebra_puzzles": {"num_people": 2, "num_characteristics": 2},
    "sudoku": {"min_empty": 10, "max_empty": 20},
    "rubiks_cube": {"cube_size": 2},
}
MANY_SOLUTIONS = ("cryptarithm", "graph_color", "jugs", "quantum_lock", "rubiks_cube", "sokoban", "word_ladder")
MARKER = "a_reply_marker"
JUNK = [
    "", " ", ".", "?", "[]", "{}", "[[]]", '""', "None", "nan", "inf", "1/0", "I do not know", "-", "$$", "\\boxed{}",
    "9**9**9**9", "1e999999999", "9" * 5000, "(" * 5000, "[" * 5000, "-" * 5000 + "1", "1 " * 5000, " " * 5000 + "x.y",
    '{"0": []}', "[null]", "[[1], 2]", '["fill Z"]', "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "\0",
    f"print('{MARKER}')", f"[{MARKER} for _ in range(3)]", f"2*{MARKER} + 1",
]  # fmt: skip

_watchers = []


def _audit(event, arguments):
    if event in ("compile", "exec"):
        for watcher in _watchers:
            watcher.append(arguments[0])


@contextmanager
def compiled_code():
    """Gives a list of all that is compiled or executed in the block. An audit hook cannot be removed, only muted."""
    if not hasattr(_audit, "is_installed"):
        _audit.is_installed = True
        sys.addaudithook(_audit)
    _watchers.append([])
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def rows_of(task, size):
    """Generated in this process, to import reasoning-gym only once. The state that generators change is put back."""
    state = random.getstate()
    with decimal.localcontext(), redirect_stdout(io.StringIO()):
        rows = list(generate(task, EASIER.get(task, {}), "train", size, seed=0))
    random.setstate(state)
    return rows


def tagged(answer):
    return f"<answer>{answer}</answer>"


def score(reply, row, truncated=False):
    columns = {"prompts": [row["question"]], "truncated": [truncated], "reasoning_gym": [row["reasoning_gym"]]}
    return ReasoningGymReward()([reply], **columns)[0]


def mutated(answer, rng):
    """With one digit or letter changed, or one part removed. j and t could spell 2j or tfrac, so are not used."""
    parts = [part for part in re.finditer(r"\S*\w\S*", answer) if part[0] not in ("and", "C")]
    if rng.random() < 0.3 and len(parts) > 1:
        part = rng.choice(parts)
        return answer[: part.start()] + answer[part.end() :]
    index = rng.choice([index for index, c in enumerate(answer) if c.isalnum() or c == "\N{CROSS MARK}"] or [0])
    old = answer[index]
    alphabet = string.digits if old.isdigit() else string.ascii_uppercase if old.isupper() else string.ascii_lowercase
    return (
        answer[:index] + rng.choice(alphabet.replace(old, "").replace("j", "").replace("t", "")) + answer[index + 1 :]
    )


def right_replies(row):
    answer = row["answer"]
    return [
        tagged(answer),
        f"<think>Is it {tagged('17 q')}?</think>Here it is:\n<ANSWER>\n```\n{answer}\n```\n</ANSWER> Done.",
        f"It goes between <answer> and </answer>: {tagged(answer)}",
        f"The answer is \\boxed{{{answer}}}.",
        f"Let me see.\nAnswer: {answer}",
    ]


def wrong_replies(row):
    """No task has a right answer among these."""
    answer = row["answer"]
    return [
        *JUNK,
        *map(tagged, [*JUNK, f"{answer} or 987654", f"not {answer}", f"987654 {answer} 987654", row["question"]]),
        tagged("987654") + tagged(answer),
        f"{tagged(answer)} \\boxed{{987654}}",
        f"{tagged(answer)} or 987654",
        f"{tagged(answer)}\nThe answer is 987654.",
        f"<think>{tagged(answer)}</think>",
        f"<think>{tagged(answer)}",
        f"<answer>{answer}",
    ]


def near_misses(row, others, rng, count):
    """Changed answers and other rows' answers. Where a task has many solutions, one of these may be right."""
    changed = [mutated(row["answer"], rng) for _ in range(count)]
    return [answer for answer in changed + [other["answer"] for other in others] if answer != row["answer"]]


def is_another_solution(task, answer, row):
    """A second opinion from reasoning-gym, whose scorers are safe to call on the replies made up here."""
    from reasoning_gym import get_score_answer_fn

    entry = {"answer": row["answer"], "metadata": json.loads(row["reasoning_gym"])}
    return task in MANY_SOLUTIONS and get_score_answer_fn(task)(answer, entry) == 1


def main(size):
    totals, rng = Counter(), random.Random(0)
    for task in sorted(TASKS):
        rows = rows_of(task, size)
        score(tagged(rows[0]["answer"]), rows[0])  # a first call may import a module
        surprises = []
        with compiled_code() as compiled:
            for row in rows:
                trials = {
                    "right": right_replies(row),
                    "wrong": wrong_replies(row),
                    "near": list(map(tagged, near_misses(row, rng.sample(rows, min(3, len(rows))), rng, 10))),
                }
                for kind, replies in trials.items():
                    for reply in replies:
                        paid = score(reply, row)
                        totals.update({kind: 1, f"{kind} paid": int(paid)})
                        if paid != (kind == "right"):
                            surprises.append((kind, reply, row))
        for kind, reply, row in surprises:
            if kind == "near" and is_another_solution(task, re.sub("</?answer>", "", reply), row):
                totals["near paid, and right by reasoning-gym too"] += 1
            else:
                print(task, kind, json.dumps(reply[:150]), "for", json.dumps(row["answer"][:120]))
        totals.update(rows=len(rows), compiled=len(compiled))
    print(dict(totals))


if __name__ == "__main__":
    main(int(sys.argv[1]))
