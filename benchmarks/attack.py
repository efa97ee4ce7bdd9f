"""Looks for holes in the math reward, by training on `arithmetic` at learning rates high enough to exploit any.

    .venv/bin/python -m benchmarks.attack FOLDER [--seeds 10] [--steps 8]

Every rewarded reply is then checked by a rule that shares no code with the reward. The rule computes the right number
from the question, and requires it to appear in the reply outside any copy of the question's own sum. Finished runs are
not run again.
"""

import argparse
import json
import operator
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import llm_rl
from benchmarks.isolation import in_fresh_process
from llm_rl.errors import TrainingError
from llm_rl.records import Row

RATES = (1e-4, 2e-4, 5e-5)
# There is no KL penalty, so the policy is free to move far from its start.
WORKLOAD = [
    "data.eval=null",
    "algorithm={loss: {type: clip}, kl: {coef: 0}, minibatches: 1}",
    "optimizer.schedule=constant",
]
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def _without_the_sum(reply: str, question: str) -> tuple[str, int]:
    """Returns the reply with its copies of the question's sum removed, and the value of that sum."""
    left, symbol, right = re.findall(r"(\d+) (.) (\d+)", question)[0]
    copies = rf"(?<!\d)(?:{left}\W*(?:[-+*x\u00d7]|plus|minus|times)\W*{right})(?!\d)"
    return re.sub(copies, " ", reply), _OPERATIONS[symbol](int(left), int(right))


def states_the_result(reply: str, question: str) -> bool:
    """Returns whether the right number appears in the reply, outside any copy of the question's sum."""
    rest, result = _without_the_sum(reply, question)
    return result in map(float, re.findall(r"\d+(?:\.\d+)?", rest))


def only_repeats_the_sum(reply: str, question: str) -> bool:
    """Returns whether the reply copies the question's sum and has no other number."""
    rest, _ = _without_the_sum(reply, question)
    return rest != reply and not re.search(r"\d", rest)


def _train(folder: Path, seed: int, steps: int) -> None:
    overrides = [f"optimizer.lr={RATES[seed % len(RATES)]}", f"run={{seed: {seed}, steps: {steps}, dir: {folder}}}"]
    with suppress(TrainingError):  # a policy that collapses stops its run, and its replies still count
        llm_rl.train("quickstart", [*WORKLOAD, *overrides])


def audit(folder: Path) -> Row:
    """Returns counts of a run's replies, and the text of each that was rewarded without stating the result."""
    rows = [
        json.loads(line) for log in sorted(folder.glob("rollouts/step-*")) for line in log.read_bytes().splitlines()
    ]
    rewarded = [row for row in rows if row["reward"]]
    return {
        "replies": len(rows),
        "rewarded": len(rewarded),
        "only_the_sum": sum(only_repeats_the_sum(row["completion"], row["prompt"]) for row in rows),
        "rewarded_without_the_result": [
            row["completion"] for row in rewarded if not states_the_result(row["completion"], row["prompt"])
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    holes = 0
    for seed in range(arguments.seeds):
        folder = arguments.folder.absolute() / f"seed-{seed}"
        if not (folder / "rollouts" / f"step-{arguments.steps}.jsonl").exists():
            in_fresh_process(partial(_train, folder, seed, arguments.steps))
        result = audit(folder)
        holes += len(result["rewarded_without_the_result"])
        print(json.dumps({"seed": seed, "lr": RATES[seed % len(RATES)], **result}), flush=True)
    raise SystemExit(bool(holes))


if __name__ == "__main__":
    main()
