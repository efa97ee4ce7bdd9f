"""`llm-rl eval`: every target on every data source, and the comparisons between them."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers import TrainerState, set_seed

from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError, TrainingError, briefly, is_out_of_memory
from llm_rl.evaluation.comparisons import compare
from llm_rl.evaluation.eval_requests import evaluation_requests, evaluation_result
from llm_rl.evaluation.journal import Journal, weights_stamp
from llm_rl.evaluation.plan import Settings, prepare
from llm_rl.evaluation.report import PLOT_MARK, Evaluation
from llm_rl.evaluation.scores import Scores
from llm_rl.evaluation.target_sampler import Engine
from llm_rl.evaluation.targets import Target, find_targets
from llm_rl.planning.run_plan import Rows, RunPlan
from llm_rl.policy.description import ModelDescription
from llm_rl.records import Row, ScoredGroup
from llm_rl.runs.folder import RunFolder, replace_text
from llm_rl.runs.health import Health
from llm_rl.runs.trained_prompts import trained_keys

log = logging.getLogger(__name__)

_MANY_CUT_OFF = 0.2
_CONDITIONS = (
    "max_new_tokens", "temperature", "dtype", "rewards", "data.system_prompt", "data.template", "data.chat_template",
    "data.chat_template_args",
)  # fmt: skip
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_REPORT_START = re.compile(rb'\s*\{\s*"results":\s*\[\s*\{\s*"target":.*?"data":.*?"run":.*?"step":', re.DOTALL)


def run_evaluation(
    names: Sequence[str],
    sources: Sequence[Any],
    dataset: Rows | None,
    settings: Settings,
    report: Path | None,
    plot: Path | None,
) -> Evaluation:
    if not (targets := find_targets(names)):
        raise InputError("Name a model, a checkpoint or a run to evaluate.")
    # Every rank holds whole weights, and takes a share of the problems.
    ranks, journal = Ranks.join(shards=False), Journal(report)
    has_memory_share = settings.sets("sampling.memory_share")
    # All targets are scored on the same problems, so one that any of them has trained on is left out for all.
    runs = dict.fromkeys(target.run for target in targets if target.run)
    trained = {key for run in runs for key in trained_keys(RunFolder(run))}
    families = []
    for _, members in groupby(targets, key=lambda target: target.run or target.model):
        models = {target: target.describe() for target in members}
        jobs = prepare(next(iter(models)), sources, dataset, settings, trained)
        families.append((models, jobs, Engine(list(jobs.values()), ranks, has_memory_share)))

    tables = (problems.table for _, jobs, _ in families for plan in jobs.values() for problems in plan.held_out)
    _check_outputs(report, plot, [Path(table.name) for table in tables])

    results: list[Row] = []
    for models, jobs, engine in families:
        with closing(engine):
            for target, model in models.items():
                for data, plan in jobs.items():
                    groups = list(_scored(target, model, plan, engine, journal, ranks, settings.top_p))
                    results.append(_result(target, data, plan, engine, groups, settings.top_p))
    overlaps = ((data, plan.evaluation_set.note) for _, jobs, _ in families for data, plan in jobs.items())
    evaluation = _with_comparisons(results, [f"{data}: {note}" for data, note in dict.fromkeys(overlaps) if note])

    def write() -> None:
        if report:
            replace_text(report, json.dumps(vars(evaluation), indent=1, default=str) + "\n")
        if plot:
            from llm_rl.evaluation.plot import draw

            draw(results, plot)
        journal.discard()

    ranks.on_main(write)
    return evaluation


def _check_outputs(report: Path | None, plot: Path | None, inputs: list[Path]) -> None:
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"The plot's name, {plot}, must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    for path in filter(None, (report, plot)):
        if path.resolve() in map(Path.resolve, inputs) or (path.exists() and not _may_be_replaced(path)):
            raise InputError(f"Cannot write {path}, which holds something else. Name another file.")
        inputs = [*inputs, path]
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"Cannot write {path}. Name an ordinary file in a folder that you can write to.")


def _may_be_replaced(path: Path) -> bool:
    """Only an empty file, or one that an earlier evaluation wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 12)
        if path.suffix.lower() in _PLOT_SUFFIXES:
            return not start or PLOT_MARK.encode() in start + file.read()
    return not start.strip() or bool(_REPORT_START.match(start))


def _scored(
    target: Target, model: ModelDescription, plan: RunPlan, engine: Engine, journal: Journal, ranks: Ranks, top_p: float
) -> Iterator[ScoredGroup]:
    requests = evaluation_requests(plan.eval_prompts, plan.recipe, top_p)
    sampler = repr((weights_stamp(model), engine.backend, engine.dtype))

    step, last_step = target.step or 0, RunFolder(target.run).last_step() if target.run else None
    state = TrainerState(global_step=step, max_steps=last_step or 1)

    def score(start: int) -> list[ScoredGroup]:
        batch = requests[start : start + engine.prompts_a_batch]
        groups = ranks.on_main(lambda: journal.read(sampler, batch))
        span = f"problems {start + 1} to {start + len(batch)} of {len(requests)}"
        log.info("%s: %s%s", target.name, span, ", sampled earlier" if groups else "")
        if groups is None:
            groups = engine.sample(model, batch)
            ranks.on_main(lambda: journal.write(sampler, batch, groups))
        set_seed(batch[0].seed % 2**32)
        return ranks.divided(lambda share: plan.grader.score(share, state), groups)

    try:
        for start in range(0, len(requests), engine.prompts_a_batch):
            yield from score(start)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(f"{briefly(error)}\nLower it with --set sampling.memory_share=0.2.") from None


def _result(target: Target, data: str, plan: RunPlan, engine: Engine, groups: list[ScoredGroup], top_p: float) -> Row:
    Health().report_reward_errors(groups)
    recipe, (summary, replies) = plan.recipe, evaluation_result(groups, plan)
    settings = {
        "model": target.model,
        "backend": engine.backend,
        "dtype": engine.dtype,
        **recipe.evaluation.model_dump(),
        "top_p": top_p,
        "max_new_tokens": recipe.sampling.max_new_tokens,
        "seed": recipe.run.seed,
        "data": recipe.data.model_dump(mode="json"),
        "rewards": {reward.name: reward.settings for reward in plan.grader.rewards},
        "reward_code": {reward.name: reward.code for reward in plan.grader.rewards},
    }
    place = {"target": target.name, "data": data, "run": target.run and str(target.run), "step": target.step}
    return place | summary | {"settings": settings, "replies": replies}


def _scores(result: Row) -> Scores:
    settings, main = result["settings"], result["main_reward"]
    rewards = {name: (own, settings["reward_code"][name]) for name, own in settings["rewards"].items()}
    if main in rewards:  # alone, its weight and its mark change no score
        own, code = rewards[main]
        rewards = {main: ({key: value for key, value in own.items() if key not in ("weight", "main")}, code)}
    return Scores.of(result["replies"], main, "source", rewards=rewards, temperatures=settings["temperature"])


def _with_comparisons(results: list[Row], notes: list[str]) -> Evaluation:
    evaluation = Evaluation(results, [], notes)
    by_data: dict[str, dict[str, Scores]] = defaultdict(dict)
    for row in results:
        by_data[row["data"]][row["target"]] = _scores(row)
    for data, by_target in by_data.items():
        if not any(scores.values for scores in by_target.values()):
            name = next(iter(by_target.values())).main_reward
            raise InputError(f"The reward '{name}' scored no reply on {data}. Fix it, and run this again.")
        comparisons, notes = compare(by_target)
        evaluation.comparisons.extend({"data": data} | row for row in comparisons)
        evaluation.notes.extend(f"{data}: {note}" for note in notes)
    if (cut_off := max(row["truncated"] for row in results)) > _MANY_CUT_OFF:
        evaluation.notes.append(f"Up to {cut_off:.0%} of a target's replies were cut off at the limit on new tokens.")
    conditions = [row["settings"] | {f"data.{k}": v for k, v in row["settings"]["data"].items()} for row in results]
    if differing := [key for key in _CONDITIONS if len({repr(each[key]) for each in conditions}) > 1]:
        evaluation.notes.append(
            f"The targets differ in {', '.join(differing)}, so a difference may not be the models' own."
        )
    return evaluation
