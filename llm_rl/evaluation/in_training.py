"""Records the evaluations made during training, and keeps them comparable when a run resumes with other settings."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from llm_rl.distributed.ranks import Ranks
from llm_rl.evaluation.eval_requests import evaluation_result
from llm_rl.evaluation.run_log import EvaluationLog
from llm_rl.evaluation.scores import Scores
from llm_rl.planning.run_plan import RunPlan
from llm_rl.records import Episode, Group, Row, ScoredGroup, StopReason
from llm_rl.rewards.building import built_in_digest
from llm_rl.rollouts.collector import Collector
from llm_rl.runs.checkpoints import Progress
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import differences
from llm_rl.runs.retention import mark_former_best

log = logging.getLogger(__name__)

# A change to any of these makes earlier replies useless for comparison.
_SAMPLING_CONDITIONS = (
    "the held-out data",
    "sampling.max_new_tokens",
    "sampling.stop",
    "evaluation.samples",
    "evaluation.temperature",
    "model.dtype",
)


@dataclass(frozen=True)
class Backlog:
    """The evaluation work that a resumed run must redo, so that all its scores are measured in the same way."""

    outdated: str | None = None
    """The reason why no earlier evaluation can be kept, or None if they can."""
    to_grade_again: list[int] = field(default_factory=list)
    """The steps whose logged replies must be graded again, because the rewards have changed or were down."""
    needs_baseline: bool = False
    """Whether the starting model must be evaluated."""

    def __bool__(self) -> bool:
        return bool(self.outdated or self.to_grade_again or self.needs_baseline)


def find_backlog(plan: RunPlan, folder: RunFolder, step: int) -> Backlog:
    """Returns what a run that resumes after `step` must redo. It is empty for a new run."""
    if not (step and plan.evaluates):
        return Backlog()
    evaluations = EvaluationLog(folder)
    before, now = folder.evaluation_conditions(), _conditions(plan)
    rows = [row for row in evaluations.rows() if row["step"] <= step]
    if not rows:
        return Backlog(needs_baseline=True)
    changed = [change.setting for change in differences(before["sampling"], now["sampling"])]
    first_replies = evaluations.replies(rows[0]["step"])
    prompts = list({reply["group"]: reply["prompt"] for reply in first_replies}.values())
    if not changed and prompts != [prompt.content for prompt in plan.eval_prompts]:
        changed.append("the set of held-out problems")
    is_graded_alike = not differences(before["grading"], now["grading"])

    def had_outage(row: Row) -> bool:
        return row["failed"] > 0 and Scores.of(evaluations.replies(row["step"]), row["main_reward"]).had_outage

    steps = [row["step"] for row in rows if not is_graded_alike or had_outage(row)]
    gradable = [step for step in steps if any("token_ids" in reply for reply in evaluations.replies(step))]
    if not is_graded_alike and gradable != steps:
        changed.append("the rewards")
    if changed:
        return Backlog(outdated=f"{' and '.join(changed)} changed", needs_baseline=True)
    return Backlog(to_grade_again=gradable, needs_baseline=rows[0]["step"] > 0)


def work_off(
    backlog: Backlog, plan: RunPlan, ranks: Ranks, folder: RunFolder, collector: Collector
) -> dict[int, list[ScoredGroup]]:
    """Does the work in the backlog, and returns the new evaluations by step.

    Collective: call it on all ranks, while the policy still has its starting weights.
    """
    evaluations: dict[int, list[ScoredGroup]] = {}
    if backlog.outdated:
        log.warning("Earlier held-out scores are set aside, since %s.", backlog.outdated)
    if backlog.needs_baseline:
        log.info("Evaluating the starting model, for a baseline.")
        collector.advance_to(Progress(), plan.last_step(0, 0))
        evaluations[0] = collector.score_held_out()
        collector.release_memory()
    for step in backlog.to_grade_again:
        log.info("Grading the held-out replies of step %d again.", step)
        groups = ranks.on_main(lambda: _logged_groups(plan, folder, step))  # noqa: B023
        evaluations[step] = collector.grade_again(groups, step)
    return evaluations


def begin_evaluations(plan: RunPlan, folder: RunFolder, backlog: Backlog, new: dict[int, list[ScoredGroup]]) -> None:
    """Records the settings that evaluations use from now on, and the `new` evaluations that `work_off` returned."""
    if not plan.evaluates:
        return
    rows = {} if backlog.outdated else {row["step"]: row for row in EvaluationLog(folder).rows()}
    if backlog.outdated or backlog.to_grade_again:
        if best := EvaluationLog(folder).best():
            mark_former_best(folder.checkpoint_path(best["step"]))
        folder.set_evaluations_aside(keep=rows.keys() - new.keys())
    folder.record_evaluation_conditions(_conditions(plan))
    rows |= {step: _write_replies(plan, folder, step, groups) for step, groups in new.items()}
    folder.rewrite("eval", [rows[step] for step in sorted(rows)])


def record_evaluation(plan: RunPlan, folder: RunFolder, step: int, groups: Sequence[ScoredGroup]) -> Row:
    """Writes an evaluation's replies and scores to the run's folder, and returns its row of eval.jsonl."""
    row = _write_replies(plan, folder, step, groups)
    folder.append("eval", row)
    return row


def _write_replies(plan: RunPlan, folder: RunFolder, step: int, groups: Sequence[ScoredGroup]) -> Row:
    """Logs the replies with their token ids, so that they can be graded again. Returns the row for eval.jsonl."""
    scores, replies = evaluation_result(groups, plan)
    episodes = (episode for scored in groups for episode in scored.group.episodes)
    rows = (reply | {"token_ids": episode.token_ids} for reply, episode in zip(replies, episodes, strict=True))
    folder.write_rollouts(f"eval-{step}", rows)
    return {"step": step, **scores}


def _logged_groups(plan: RunPlan, folder: RunFolder, step: int) -> list[Group]:
    by_problem = groupby(EvaluationLog(folder).replies(step), key=lambda reply: reply["group"])
    return [
        Group(
            plan.eval_prompts[number],
            [Episode(reply["token_ids"], [], _stop_reason(reply)) for reply in replies],
            step,
        )
        for number, replies in by_problem
    ]


def _stop_reason(reply: Row) -> StopReason:
    """Returns why a logged reply ended. Logs from before stop strings existed have no `stop_reason`."""
    if reply["truncated"]:
        return "length"
    # In an old log, a reward's note may have this name, so other values are not trusted.
    return "stop_string" if reply.get("stop_reason") == "stop_string" else "end_token"


def _conditions(plan: RunPlan) -> Row:
    """Returns the settings that decide how held-out replies are sampled, and those that decide how they are graded."""
    period = plan.period(0, 0)
    settings = period.settings()
    template = repr(plan.model.tokenizer.chat_template)
    sampling = {key: settings[key] for key in _SAMPLING_CONDITIONS}
    sampling["the chat template"] = hashlib.sha256(template.encode()).hexdigest()[:12]
    uses_built_in = any(reward.is_built_in for reward in plan.grader.rewards)
    grading = period.reward_settings() | ({"the built-in rewards": built_in_digest()} if uses_built_in else {})
    return {"sampling": sampling, "grading": grading}
