"""Times llm-rl and TRL from the start to a held-out score on `arithmetic`, on a CPU.

    .venv-vllm/bin/python -m benchmarks.score

Each side's learning rate is tuned on seed 0. One judge scores both sides after every step, off the clock.
Each run is printed as a line of JSON as soon as it ends.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import psutil
from torch import Tensor

import llm_rl
import reward_models
from benchmarks.contest import Settings, ranked, sweep_summary, try_trl
from benchmarks.isolation import in_fresh_process
from benchmarks.sides import Batch, train_trl_on_prompts
from benchmarks.update import sample_groups
from llm_rl.config import Recipe
from llm_rl.evaluation.held_out import evaluation_requests, evaluation_summary
from llm_rl.job import Job, prepare_job
from llm_rl.loop import Loop
from llm_rl.policy.model import load_policy
from llm_rl.ranks import Ranks
from llm_rl.recipe import load_recipe
from llm_rl.records import Row
from llm_rl.sampling.backends import start_sampler
from llm_rl.sampling.protocol import Sampler

# The quickstart's batch, with the objective that both sides have by default, but no KL penalty.
WORKLOAD = [
    "sampling.backend=vllm",
    "algorithm={kl: {coef: 0}}",
    "optimizer={beta2: 0.999}",
    "evaluation.limit=100",
    "run={steps: 20, eval_every: 0}",
]
_SWEEP_GROUPS = 2


class _Finished(Exception):
    pass


class Race:
    def __init__(self, recipe: Recipe, target: float) -> None:
        self._recipe, self._target = recipe, target
        self._first_step_at, self._judging, self._seconds = 0.0, 0.0, 0.0
        self._scores: list[float] = []

    def begin(self) -> None:
        self._first_step_at = time.time()

    def after_step(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        paused_at = time.time()
        self._seconds = paused_at - self._first_step_at - self._judging
        job, sampler = self._judge
        sampler.load_weights(weights, 0)
        groups = job.grader.score(sampler.sample(evaluation_requests(job.eval_prompts, self._recipe)))
        self._scores.append(evaluation_summary(groups, job.grader.main_reward)["pass@1"])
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
    def _judge(self) -> tuple[Job, Sampler]:
        job, ranks = prepare_job(self._recipe), Ranks(Ranks.join().device)
        policy = load_policy(job.model, self._recipe, ranks)
        return job, start_sampler("embedded", policy, self._recipe, ranks, job.longest_rollout)


def race_ours(recipe: Recipe, target: float) -> Row:
    race, run, step = Race(recipe, target), Loop.run, Loop.step

    def timed_run(*arguments: Any) -> None:
        race.begin()
        run(*arguments)

    def judged_step(loop: Loop, *arguments: Any) -> Row:
        row = step(loop, *arguments)
        race.after_step(loop.learner.policy.weights())
        return row

    Loop.run, Loop.step = timed_run, judged_step  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as folder, suppress(_Finished):
        llm_rl.train(recipe, [f"run.dir={folder}"])
    return race.result()


def race_trl(settings: Settings, recipe: Recipe, target: float) -> Row:
    import transformers

    race = Race(recipe, target)

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[Any]:
        cut_off = [ids[-1] not in job.model.stop_ids for ids in completion_ids]
        return reward_models.math_reward(completions, truncated=cut_off, answer=answer)

    class Judge(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            race.begin()

        def on_step_end(self, *_: Any, model: Any, **__: Any) -> None:
            race.after_step(model.state_dict().items())

    job = prepare_job(recipe)
    with suppress(_Finished):
        train_trl_on_prompts(job, job.last_step(0, 0), settings.micro_batch, settings.weights, reward, Judge())
    return race.result()


def results(recipe: Recipe, candidates: list[Settings], rates: list[float], seeds: int, target: float) -> Iterator[Row]:
    if len(candidates) > 1:
        batch = Batch(in_fresh_process(partial(sample_groups, recipe))[:_SWEEP_GROUPS])
        sweep = {each: try_trl(in_fresh_process, recipe, batch, each) for each in candidates}
        candidates = ranked(sweep)
        yield {"trl_sweep": sweep_summary(sweep)}
    sides: dict[str, Callable[[Recipe, float], Row]] = {"llm-rl": race_ours, "trl": partial(race_trl, candidates[0])}

    def run(side: str, lr: float, seed: int, steps: int | None) -> Row:
        changed = load_recipe(recipe, [f"optimizer.lr={lr}", f"run.seed={seed}", f"run.steps={steps}"])
        return {"side": side, "lr": lr, "seed": seed} | in_fresh_process(partial(sides[side], changed, target))

    runs: dict[str, list[Row]] = {side: [] for side in sides}
    for lr in rates:
        for side, best in runs.items():
            # A rate has lost once it has taken as many steps as the best so far.
            if steps := len(best[0]["scores"]) - 1 if best else recipe.run.steps:
                yield (row := run(side, lr, 0, steps))
                runs[side] = [row] if row["reached"] else best
    if not all(runs.values()):
        raise SystemExit("A side reached the score at no learning rate. Lower --target, or try other --rates.")
    for seed in range(1, seeds):
        for side, rows in runs.items():
            rows.append(run(side, rows[0]["lr"], seed, recipe.run.steps))
            yield rows[-1]
    yield {"trl_best": str(candidates[0]), **{side: _medians(rows) for side, rows in runs.items()}}


def _medians(rows: list[Row]) -> Row:
    """A run that never reached the score counts as endless."""
    training = [row["seconds"] if row["reached"] else float("inf") for row in rows]
    whole = [seconds + row["start_up_seconds"] for seconds, row in zip(training, rows, strict=True)]
    return {"lr": rows[0]["lr"], "seconds": statistics.median(training), "with_start_up": statistics.median(whole)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="changes to the workload, as key=value")
    parser.add_argument("--target", type=float, default=0.3, help="greedy pass@1")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 2e-4, 5e-5], help="the likeliest first")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8, 16], help="TRL's sizes to sweep")
    parser.add_argument("--weights", nargs="+", default=["float32", "bfloat16"], help="TRL's weight dtypes to sweep")
    arguments = parser.parse_args()
    recipe = load_recipe("quickstart", [*WORKLOAD, *arguments.overrides])
    candidates = [Settings(weights, size) for weights in arguments.weights for size in arguments.micro_batches]
    for row in results(recipe, candidates, arguments.rates, arguments.seeds, arguments.target):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
