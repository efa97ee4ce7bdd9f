"""Runs `llm-rl eval`: it scores every target on every data source, and compares the targets."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from transformers import TrainerState, set_seed

from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError
from llm_rl.evaluation.comparisons import compare
from llm_rl.evaluation.eval_requests import evaluation_requests, evaluation_result
from llm_rl.evaluation.journal import Journal, weights_stamp
from llm_rl.evaluation.output_files import check_outputs, write_outputs
from llm_rl.evaluation.plan import EvaluationSetup, plan_evaluation
from llm_rl.evaluation.report import Evaluation
from llm_rl.evaluation.scores import Scores
from llm_rl.evaluation.target_sampler import TargetSampler
from llm_rl.evaluation.targets import Target, find_targets
from llm_rl.planning.out_of_memory import explaining_out_of_memory
from llm_rl.planning.run_plan import RunPlan
from llm_rl.policy.description import ModelDescription
from llm_rl.records import Row, ScoredGroup
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.health import Health
from llm_rl.runs.trained_prompts import trained_keys

log = logging.getLogger(__name__)

_MANY_CUT_OFF = 0.2
_SETTINGS_THAT_AFFECT_SCORES = (
    "max_new_tokens", "stop", "temperature", "dtype", "rewards", "data.system_prompt", "data.template",
    "data.chat_template", "data.chat_template_args",
)  # fmt: skip


@dataclass(frozen=True)
class _Family:
    """Targets that share their plans and one sampler: the checkpoints of a run, or a single model."""

    models: dict[Target, ModelDescription]
    plans: dict[str, RunPlan]
    """The plan for each data source, by the source's name."""
    sampler: TargetSampler


def run_evaluation(names: Sequence[str], setup: EvaluationSetup, report: Path | None, plot: Path | None) -> Evaluation:
    """Scores the named targets, writes the JSON report and the plot if they have paths, and returns the results.

    Collective: call it on all ranks. Each rank holds a whole model and takes a share of the problems.
    """
    if not (targets := find_targets(names)):
        raise InputError("Name a model, a checkpoint or a run to evaluate.")
    ranks = Ranks.join(shards=False)
    families = _plan_families(targets, setup, ranks)
    plans = [(data, plan) for family in families for data, plan in family.plans.items()]
    check_outputs(report, plot, (Path(problems.table.name) for _, plan in plans for problems in plan.held_out))

    journal = Journal(report)
    top_p = setup.options.top_p
    results: list[Row] = []
    for family in families:
        with closing(family.sampler) as sampler:
            for target, model in family.models.items():
                for data, plan in family.plans.items():
                    groups = list(_sample_and_score(target, model, plan, sampler, journal, ranks, top_p))
                    results.append(_result(target, data, plan, sampler, groups, top_p))
    overlap_notes = (f"{data}: {plan.evaluation_set.note}" for data, plan in plans if plan.evaluation_set.note)
    evaluation = _with_comparisons(results, list(dict.fromkeys(overlap_notes)))

    def finish() -> None:
        write_outputs(evaluation, report, plot)
        journal.discard()

    ranks.on_main(finish)
    return evaluation


def _plan_families(targets: list[Target], setup: EvaluationSetup, ranks: Ranks) -> list[_Family]:
    # All targets are scored on the same problems, so a problem that any of them was trained on is left out for all.
    runs = dict.fromkeys(target.run for target in targets if target.run)
    trained = {key for run in runs for key in trained_keys(RunFolder(run))}
    families = []
    for _, members in groupby(targets, key=lambda target: target.run or target.model):
        models = {target: target.describe() for target in members}
        plans = plan_evaluation(next(iter(models)), setup, trained)
        sampler = TargetSampler(list(plans.values()), ranks, setup.is_overridden("sampling.memory_share"))
        families.append(_Family(models, plans, sampler))
    return families


def _sample_and_score(
    target: Target,
    model: ModelDescription,
    plan: RunPlan,
    sampler: TargetSampler,
    journal: Journal,
    ranks: Ranks,
    top_p: float,
) -> Iterator[ScoredGroup]:
    """Yields the scored replies to each problem. A batch that the journal holds is not sampled again."""
    requests = evaluation_requests(plan.eval_prompts, plan.recipe, top_p)
    sampler_key = repr((weights_stamp(model), sampler.backend, sampler.dtype))
    last_step = RunFolder(target.run).last_step() if target.run else None
    state = TrainerState(global_step=target.step or 0, max_steps=last_step or 1)

    def score_batch(start: int) -> list[ScoredGroup]:
        batch = requests[start : start + sampler.batch_size]
        groups = ranks.on_main(lambda: journal.read(sampler_key, batch))
        span = f"problems {start + 1} to {start + len(batch)} of {len(requests)}"
        log.info("%s: %s%s", target.name, span, ", sampled earlier" if groups else "")
        if groups is None:
            groups = sampler.sample(model, batch)
            ranks.on_main(lambda: journal.write(sampler_key, batch, groups))
        set_seed(batch[0].seed % 2**32)  # for rewards that use random numbers
        return ranks.divided(lambda share: plan.grader.score(share, state), groups)

    with explaining_out_of_memory("evaluation", sampler.recipe):
        for start in range(0, len(requests), sampler.batch_size):
            yield from score_batch(start)


def _result(
    target: Target, data: str, plan: RunPlan, sampler: TargetSampler, groups: list[ScoredGroup], top_p: float
) -> Row:
    """Returns an entry of `Evaluation.results`."""
    Health().report_reward_errors(groups)
    summary, replies = evaluation_result(groups, plan)
    recipe = plan.recipe
    settings = {
        "model": target.model,
        "backend": sampler.backend,
        "dtype": sampler.dtype,
        **recipe.evaluation.model_dump(),
        "top_p": top_p,
        "max_new_tokens": recipe.sampling.max_new_tokens,
        "stop": recipe.sampling.stop,
        "seed": recipe.run.seed,
        "data": recipe.data.model_dump(mode="json"),
        "rewards": {reward.name: reward.settings for reward in plan.grader.rewards},
        "reward_code": {reward.name: reward.code for reward in plan.grader.rewards},
    }
    subject = {"target": target.name, "data": data, "run": target.run and str(target.run), "step": target.step}
    return subject | summary | {"settings": settings, "replies": replies}


def _scores_to_compare(result: Row) -> Scores:
    """Returns a result's scores, with the rewards and the temperature that another result must share for a verdict."""
    settings = result["settings"]
    main = result["main_reward"]
    rewards = {name: (config, settings["reward_code"][name]) for name, config in settings["rewards"].items()}
    if main in rewards:  # the score comes from this reward alone, so `weight`, `main` and the others do not matter
        config, code = rewards[main]
        rewards = {main: ({key: value for key, value in config.items() if key not in ("weight", "main")}, code)}
    return Scores.of(result["replies"], main, "source", rewards=rewards, temperatures=settings["temperature"])


def _with_comparisons(results: list[Row], notes: list[str]) -> Evaluation:
    """Returns the results, with the comparisons on each data source and the notes that a reader needs."""
    evaluation = Evaluation(results, [], notes)
    by_data: dict[str, dict[str, Scores]] = defaultdict(dict)
    for row in results:
        by_data[row["data"]][row["target"]] = _scores_to_compare(row)
    for data, by_target in by_data.items():
        if not any(scores.values for scores in by_target.values()):
            name = next(iter(by_target.values())).main_reward
            raise InputError(f"The reward '{name}' scored no reply on {data}. Fix it, and run this again.")
        comparisons, caveats = compare(by_target)
        evaluation.comparisons.extend({"data": data} | row for row in comparisons)
        evaluation.notes.extend(f"{data}: {caveat}" for caveat in caveats)
    if (cut_off := max(row["truncated"] for row in results)) > _MANY_CUT_OFF:
        evaluation.notes.append(f"Up to {cut_off:.0%} of a target's replies were cut off at the limit on new tokens.")
    settings = [row["settings"] | {f"data.{k}": v for k, v in row["settings"]["data"].items()} for row in results]
    if differing := [key for key in _SETTINGS_THAT_AFFECT_SCORES if len({repr(each[key]) for each in settings}) > 1]:
        evaluation.notes.append(
            f"The targets differ in {', '.join(differing)}, so a difference in score may not come from the models."
        )
    return evaluation
