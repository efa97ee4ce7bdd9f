"""Times llm-rl and TRL from the start to a held-out score on `arithmetic`, on a CPU.

    .venv-vllm/bin/python -m benchmarks.score RUNS.jsonl

Each side's learning rate is tuned over three seeds. After every step, the same evaluation code scores either side's
weights, and that time is not counted.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from torch import Tensor

import llm_rl
import reward_models
from benchmarks.contest import Settings, ranked, sweep_summary, try_trl
from benchmarks.isolation import in_fresh_process
from benchmarks.sides import Batch, train_trl_on_prompts
from benchmarks.update import sample_groups
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.evaluation.eval_requests import evaluation_requests, evaluation_result
from llm_rl.planning.run_plan import RunPlan, plan_run
from llm_rl.policy.model import load_policy
from llm_rl.records import Row
from llm_rl.sampling.backends import start_sampler
from llm_rl.sampling.protocol import Sampler
from llm_rl.training.loop import Loop

# The quickstart's batch, with the objective that both sides have by default, but no KL penalty.
WORKLOAD = [
    "sampling.backend=vllm",
    "algorithm={kl: {coef: 0}}",
    "optimizer={beta2: 0.999}",
    "evaluation.limit=100",
    "run={steps: 10, eval_every: 0}",
]
# The learning rates to try for each dtype of weights, the most promising first. bf16 weights round part of each update
# away, so they need higher rates.
RATES = {"float32": (5e-5, 1e-4, 2e-5), "bfloat16": (1e-4, 2e-4, 5e-5)}
_SEEDS = 3
_SWEEP_GROUPS = 2


class _Finished(Exception):
    pass


class Race:
    """Times one training run until it reaches the target score. Time spent on scoring is not counted."""

    def __init__(self, recipe: Recipe, target: float) -> None:
        self._recipe = recipe
        self._target = target
        self._first_step_at = 0.0
        self._judging = 0.0
        self._seconds = 0.0
        self._scores: list[float] = []

    def begin(self) -> None:
        self._first_step_at = time.time()

    def after_step(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Scores `weights`, and raises `_Finished` once they reach the target or the steps are used up."""
        paused_at = time.time()
        self._seconds = paused_at - self._first_step_at - self._judging
        plan, sampler = self._judge
        sampler.load_weights(weights, 0)
        groups = plan.grader.score(sampler.sample(evaluation_requests(plan.eval_prompts, self._recipe)))
        self._scores.append(evaluation_result(groups, plan)[0]["score"])
        self._judging += time.time() - paused_at
        if self._scores[-1] >= self._target or len(self._scores) == self._recipe.run.steps:
            raise _Finished

    def result(self) -> Row:
        return {
            "reached": self._scores[-1] >= self._target,
            "seconds": round(self._seconds, 1),
            "start_up_seconds": round(self._first_step_at - psutil.Process().create_time(), 1),
            "scores": self._scores,
        }

    @cached_property
    def _judge(self) -> tuple[RunPlan, Sampler]:
        plan = plan_run(self._recipe)
        ranks = Ranks(Ranks.join().device)
        policy = load_policy(plan.model, self._recipe, ranks)
        return plan, start_sampler("embedded", policy, self._recipe, ranks, plan.longest_rollout)


def race_ours(recipe: Recipe, target: float) -> Row:
    """Trains with llm-rl until it reaches `target`, and returns `Race.result`."""
    race = Race(recipe, target)
    run, step = Loop.run, Loop.step

    def timed_run(*arguments: Any) -> None:
        race.begin()
        run(*arguments)

    def judged_step(loop: Loop, *arguments: Any) -> Row:
        row = step(loop, *arguments)
        race.after_step(loop.learner.policy.weights())
        return row

    timed_loop = patch.multiple(Loop, run=timed_run, step=judged_step)
    with timed_loop, tempfile.TemporaryDirectory() as folder, suppress(_Finished):
        llm_rl.train(recipe, [f"run.dir={folder}"])
    return race.result()


def race_trl(settings: Settings, recipe: Recipe, target: float) -> Row:
    """Trains with TRL until it reaches `target`, and returns `Race.result`."""
    import transformers

    race = Race(recipe, target)

    def reward(completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[Any]:
        cut_off = [ids[-1] not in plan.model.stop_ids for ids in completion_ids]
        return reward_models.math_reward(completions, columns["prompts"], cut_off, answer=columns["answer"])

    class Judge(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            race.begin()

        def on_step_end(self, *_: Any, model: Any, **__: Any) -> None:
            race.after_step(model.state_dict().items())

    plan = plan_run(recipe)
    with suppress(_Finished):
        train_trl_on_prompts(plan, plan.last_step(0, 0), settings.micro_batch, settings.weights, reward, Judge())
    return race.result()


class Runs:
    """Makes runs and appends their results to a file. If the file already has the answer, the run is not repeated."""

    def __init__(self, recipe: Recipe, settings: Settings, target: float, log: Path) -> None:
        self._recipe = recipe
        self._target = target
        self._log = log
        self._sides: dict[str, Callable[..., Row]] = {"llm-rl": race_ours, "trl": partial(race_trl, settings)}

    def within(self, steps: int, side: str, lr: float, seed: int) -> Row | None:
        """Returns the run's result if it reaches the target within `steps` steps, and otherwise None."""
        name: Row = {"side": side, "lr": lr, "seed": seed}
        known = map(json.loads, self._log.read_text().splitlines() if self._log.exists() else [])
        row = next(
            (r for r in known if name.items() <= r.items() and (r["reached"] or len(r["scores"]) >= steps)), None
        )
        if row is None:
            recipe = load_recipe(self._recipe, [f"optimizer.lr={lr}", f"run.seed={seed}", f"run.steps={steps}"])
            row = name | in_fresh_process(partial(self._sides[side], recipe, self._target))
            with self._log.open("a") as log:
                print(json.dumps(row), file=log)
        return row if row["reached"] and len(row["scores"]) <= steps else None


def tuned(runs: Runs, side: str, rates: Sequence[float], steps: int) -> Row | None:
    """Returns the median run at the learning rate whose median run needs the fewest steps.

    It takes several seeds, because a single one could favour an unstable rate that was lucky.
    """
    best = None
    for lr in rates:
        reached: list[Row] = []
        for seed in range(_SEEDS):
            if steps and seed - len(reached) <= _SEEDS // 2:  # otherwise most seeds have already failed at this rate
                reached += filter(None, [runs.within(steps, side, lr, seed)])
        if len(reached) > _SEEDS // 2:
            best = sorted(reached, key=lambda row: row["seconds"])[_SEEDS // 2]
            steps = len(best["scores"]) - 1
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="a file for each run's results; use a new one for other settings")
    parser.add_argument("overrides", nargs="*", help="changes to the workload, as key=value")
    parser.add_argument("--target", type=float, default=0.45, help="greedy pass@1")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL's sizes to sweep")
    parser.add_argument("--weights", nargs="+", default=["float32", "bfloat16"], help="TRL's weight dtypes to sweep")
    arguments = parser.parse_args()
    recipe = load_recipe("quickstart", [*WORKLOAD, *arguments.overrides])
    candidates = [Settings(weights, size) for weights in arguments.weights for size in arguments.micro_batches]
    if len(candidates) > 1:
        batch = Batch(in_fresh_process(partial(sample_groups, recipe))[:_SWEEP_GROUPS])
        sweep = {each: try_trl(in_fresh_process, recipe, batch, each) for each in candidates}
        candidates = ranked(sweep)
        print(json.dumps({"trl_sweep": sweep_summary(sweep)}), flush=True)
    runs = Runs(recipe, candidates[0], arguments.target, arguments.log)
    for side, rates in {"llm-rl": RATES["float32"], "trl": RATES[candidates[0].weights]}.items():
        print(json.dumps({side: tuned(runs, side, rates, recipe.run.steps or 0)}), flush=True)


if __name__ == "__main__":
    main()
