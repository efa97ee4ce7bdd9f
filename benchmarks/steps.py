"""Times whole steps of llm-rl and of TRL on a CPU: sync, sampling, grading, the reference pass and the update.

    .venv-vllm/bin/python -m benchmarks.steps GSM8K_TRAIN.jsonl [WORKLOAD ...]

Both sides run at once in processes of their own, but take turns step by step, so that only one ever computes.
Each result is printed as a line of JSON as soon as it is known.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import llm_rl
from benchmarks.contest import Settings, ranked, sweep_summary, try_trl
from benchmarks.floors import Ceilings, measure_ceilings, sampling_floor, update_floor
from benchmarks.isolation import EndTurn, in_fresh_process, in_turns
from benchmarks.memory import mixed_rewards
from benchmarks.sides import Batch, clock, peak_gib, train_trl_on_prompts
from benchmarks.update import sample_groups
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.planning.run_plan import plan_run
from llm_rl.training.display import ProgressDisplay

Row = dict[str, Any]

WORKLOADS = {
    "base": [],
    "4-shot": [],
    "lora": ["model.lora={rank: 16}"],
    "360m": ["model.name=HuggingFaceTB/SmolLM2-360M-Instruct"],
    "no-vllm": ["sampling.backend=embedded"],
}
_SHOTS = 4


def workload(name: str, data: str, overrides: list[str]) -> Recipe:
    """Returns the recipe for one of the `WORKLOADS`, on the file `data`."""
    settings: dict[str, Any] = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": data},
        "sampling": {"backend": "vllm", "prompts_per_step": 8, "group_size": 8, "max_new_tokens": 128},
    }
    if name == "4-shot":
        examples = map(json.loads, Path(data).read_text().splitlines()[-_SHOTS:])
        settings["data"]["system_prompt"] = "\n\n".join(f"Q: {row['question']}\nA: {row['answer']}" for row in examples)
    return load_recipe(settings, [*WORKLOADS[name], *overrides])


def our_steps(recipe: Recipe, steps: int, end_turn: EndTurn) -> list[Row]:
    """Runs the ordinary `train`, and returns its metrics.

    Its turn ends where a step would be displayed, because the step's time has been recorded by then.
    """
    ProgressDisplay.show_step = lambda *_: end_turn()  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as folder:
        rows = llm_rl.train(recipe, [f"run={{dir: {folder}, steps: {steps}}}"], rewards=mixed_rewards).metrics
    return [row | {"sample_seconds": row["sample_seconds"] + row["sync_seconds"]} for row in rows]


def trl_steps(recipe: Recipe, steps: int, settings: Settings, end_turn: EndTurn) -> list[Row]:
    """Trains with TRL, ending its turn after each step. Returns rows with the same keys as llm-rl's metrics."""
    import transformers

    plan = plan_run(recipe)
    rows = []
    marks: dict[str, float] = {}

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        marks["tokens"] = sum(map(len, completion_ids))
        return mixed_rewards(completions)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks["start"] = clock()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            rows.append({"step_seconds": clock() - marks["start"], "sample_seconds": marks["sampled"] - marks["start"]})
            rows[-1] |= {"completion_tokens": marks["tokens"], "peak_memory_gib": peak_gib()}
            end_turn()

    _mark_the_end_of_sampling(marks)
    train_trl_on_prompts(plan, steps, settings.micro_batch, settings.weights, reward, Clock())
    return rows


def _mark_the_end_of_sampling(marks: dict[str, float]) -> None:
    """Patches TRL to record when sampling ends. The reward cannot tell, since the reference pass comes before it."""
    import trl

    generate = trl.GRPOTrainer._generate

    def timed(*arguments: Any) -> Any:
        result = generate(*arguments)
        marks["sampled"] = clock()
        return result

    trl.GRPOTrainer._generate = timed


def contest(recipe: Recipe, steps: int, candidates: list[Settings], ceilings: Ceilings) -> Row:
    """Times `steps` steps of both sides after a warm-up, with TRL's fastest `candidates`. Returns a result row."""
    groups = in_fresh_process(partial(sample_groups, recipe))
    row: Row = {}
    if len(candidates) > 1:  # one group is enough to rank TRL's settings
        sweep = {each: try_trl(in_fresh_process, recipe, Batch(groups[:1]), each) for each in candidates}
        candidates = ranked(sweep)
        row["trl_sweep"] = sweep_summary(sweep)
    sides = partial(our_steps, recipe, steps + 1), partial(trl_steps, recipe, steps + 1, candidates[0])
    ours, theirs = (_summary(rows[1:]) for rows in in_turns(*sides))
    config = plan_run(recipe).model.config
    ratios = {f"{key}_ratio": round(theirs[key] / ours[key], 2) for key in ("step", "sampling", "rest", "peak_gib")}
    row |= {"trl_best": str(candidates[0]), "llm-rl": ours, "trl": theirs, **ratios}
    row["sampling_floor"] = round(sampling_floor(config, groups, torch.bfloat16, ceilings), 1)
    return row | ({} if recipe.model.lora else {"update_floor": round(update_floor(config, groups, True, ceilings), 1)})


def _summary(rows: list[Row]) -> Row:
    step, sampling = ([row[key] for row in rows] for key in ("step_seconds", "sample_seconds"))
    figures = {"step": step, "sampling": sampling, "rest": [a - b for a, b in zip(step, sampling, strict=True)]}
    return {key: round(statistics.median(values), 3) for key, values in figures.items()} | {
        "steps": [round(seconds, 1) for seconds in step],
        "completion_tokens": round(statistics.fmean(row["completion_tokens"] for row in rows)),
        "peak_gib": round(rows[-1]["peak_memory_gib"], 2),
    }


def results(arguments: argparse.Namespace) -> Iterator[Row]:
    ceilings = measure_ceilings(torch.device("cpu"), 2048)
    yield {"row": "machine", **vars(ceilings)}
    candidates = [Settings(weights, size) for weights in arguments.weights for size in arguments.micro_batches]
    for name in arguments.workloads or WORKLOADS:
        yield {"row": name} | contest(
            workload(name, arguments.data, arguments.set), arguments.steps, candidates, ceilings
        )


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a JSON Lines file of GSM8K problems")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--steps", type=int, default=3, help="after one that warms up")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL's sizes to sweep")
    parser.add_argument("--weights", nargs="+", default=["float32", "bfloat16"], help="TRL's weight dtypes to sweep")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="changes to the workloads")
    return parser


if __name__ == "__main__":
    for result in results(parser().parse_args()):
        print(json.dumps(result), flush=True)
