"""Compares the trust-region methods, and training with and without a critic, on SmolLM2-135M with LoRA.

    python -m benchmarks.study FOLDER [METHOD ...]

It prints a table and draws FOLDER/study.png. Finished runs in FOLDER are not run again.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import llm_rl
from llm_rl.data.arithmetic import arithmetic_rows
from llm_rl.records import Row
from llm_rl.training.result import TrainingResult

SEVERAL_UPDATES = {"epochs": 3, "minibatches": 2}
METHODS: dict[str, Row] = {
    **{name: {"loss": {"type": name}, **SEVERAL_UPDATES} for name in ("clip", "spo", "adaptive_kl", "tv")},
    "trpo": {"loss": {"type": "trpo"}},
    "clip with gae": {"advantage": {"type": "gae"}, **SEVERAL_UPDATES},
    **{name: {"loss": {"type": name}, **SEVERAL_UPDATES} for name in ("plain_clip", "cispo", "gspo")},
}
_PLOTTED = 6
_PANELS = {
    "reward": "Training reward",
    "kl": "KL to the start (nats a token)",
    "past_band": "Mean distance past the band",
}


def first_number(completions: Sequence[str], answer: Sequence[str]) -> list[float]:
    """Rewards a reply whose first number is the answer. That number must not be cut off by the length limit."""
    found = (re.match(r"\D*(\d+)(?![\d]|[.,]\d|$)", text) for text in completions)
    return [float(bool(match and match[1] == gold)) for match, gold in zip(found, answer, strict=True)]


def train(folder: Path, method: str, seed: int, overrides: Sequence[str]) -> TrainingResult:
    recipe = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 8}},
        "data": {"chat_template": False},
        "sampling": {"backend": "embedded", "prompts_per_step": 8, "group_size": 4, "max_new_tokens": 5},
        "algorithm": METHODS[method],
        "optimizer": {"lr": 1e-4},
        "evaluation": {"limit": 100, "samples": 4, "temperature": 1.0},
        "run": {"dir": str(folder / f"{method}-{seed}"), "steps": 10, "seed": seed},
    }
    train_rows, test_rows = (
        [{"prompt": f"Answer: {row['prompt'][8:-1]} =", "answer": row["answer"]} for row in arithmetic_rows(split)]
        for split in ("train", "test")
    )
    with redirect_stdout(sys.stderr):
        return llm_rl.train(recipe, overrides, rewards=first_number, dataset=train_rows, eval_dataset=test_rows)


def summary(runs: Sequence[TrainingResult]) -> Row:
    """Returns one method's figures, over the runs of all its seeds."""

    def mean(key: str) -> float:
        return round(statistics.fmean(row[key] for run in runs for row in run.metrics), 4)

    return {
        "before": [round(run.evaluations[0]["pass@1"], 3) for run in runs],
        "after": [round(run.evaluations[-1]["pass@1"], 3) for run in runs],
        "last_kl": round(statistics.fmean(run.metrics[-1]["kl"] for run in runs), 3),
        **{key: mean(key) for key in ("kl_old", "outside_band", "past_band", "step_seconds")},
    }


def draw(results: dict[str, list[TrainingResult]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for method, runs in list(results.items())[:_PLOTTED]:
            values = np.array([[row[key] for row in run.metrics] for run in runs])
            steps = np.arange(1, values.shape[1] + 1)
            axes.plot(steps, values.mean(0), label=method)
            axes.fill_between(steps, values.min(0), values.max(0), alpha=0.08, linewidth=0)
        axes.set(title=title, xlabel="step", yscale="log" if key == "past_band" else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=f"of {', '.join(METHODS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="changes to every run")
    arguments = parser.parse_args()
    results = {}
    for method in arguments.methods or METHODS:
        results[method] = [train(arguments.folder, method, seed, arguments.set) for seed in range(arguments.seeds)]
        print(json.dumps({"method": method} | summary(results[method])), flush=True)
    draw(results, arguments.folder / "study.png")


if __name__ == "__main__":
    main()
