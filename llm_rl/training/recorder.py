"""Writing each step's metrics and rollouts, and each evaluation, to the run folder and the trackers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from llm_rl.algorithms.advantages import count_with_advantage
from llm_rl.distributed.ranks import Ranks
from llm_rl.evaluation.in_training import record_evaluation
from llm_rl.evaluation.run_log import EvaluationLog, best_of
from llm_rl.evaluation.scores import Scores
from llm_rl.planning.run_plan import RunPlan
from llm_rl.records import Rollout, Row, ScoredGroup
from llm_rl.rollouts.batch_source import Batch
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.rows import rollout_rows, training_summary
from llm_rl.runs.trackers import Trackers
from llm_rl.runs.trained_prompts import record_trained


@dataclass(frozen=True)
class StepTimes:
    """The timing of one step. The two start times are readings of `time.perf_counter`."""

    sync_seconds: float
    """How long the sampler took to get the weights. An evaluation may come between that and sampling."""
    sampling_started: float
    update_started: float


class Recorder:
    """Logs steps and evaluations.

    Its methods are collective: call them on all ranks. The main rank writes, and all get its result.
    """

    def __init__(self, plan: RunPlan, ranks: Ranks, folder: RunFolder, trackers: Trackers) -> None:
        self._plan = plan
        self._ranks = ranks
        self._folder = folder
        self._trackers = trackers

    def record_step(
        self,
        step: int,
        batch: Batch,
        advantages: Sequence[Sequence[float]],
        rollouts: Sequence[Rollout],
        update: Row,
        times: StepTimes,
    ) -> Row:
        """Logs a step, and returns its row of metrics.jsonl.

        `advantages` has a list for each trained group, `rollouts` is what the learner got, and `update` its metrics.
        """
        replies = list(rollout_rows(batch.groups, dict(zip(batch.trained, advantages, strict=True))))
        row = {
            "step": step,
            **training_summary(batch.groups),
            **batch.metrics,
            **update,
            "pass_rate": Scores.of(replies, self._plan.grader.main_reward).pass_rate,
            "with_advantage": count_with_advantage(rollouts, self._plan.recipe.algorithm) / len(replies),
            "largest_advantage": max((abs(value) for group in advantages for value in group), default=None),
            "sync_seconds": times.sync_seconds,
            "sample_seconds": times.update_started - times.sampling_started,
            "update_seconds": time.perf_counter() - times.update_started,
            "peak_memory_gib": self._ranks.peak_memory_bytes / 2**30,
        }

        def write() -> Row:
            self._folder.write_rollouts(f"step-{step}", replies)
            record_trained(self._folder, step, (scored.group.prompt for scored in batch.trained_groups))
            row["step_seconds"] = times.sync_seconds + time.perf_counter() - times.sampling_started
            self._folder.append("metrics", row)
            self._trackers.log(row)
            return row

        return self._ranks.on_main(write)

    def record_evaluation(self, step: int, groups: Sequence[ScoredGroup]) -> tuple[Row, bool]:
        """Logs an evaluation. Returns its row of eval.jsonl, and whether it is the run's best so far."""

        def write() -> tuple[Row, bool]:
            best = EvaluationLog(self._folder).best()
            row = record_evaluation(self._plan, self._folder, step, groups)
            self._trackers.log(row, "eval/")
            return row, best_of([best, row] if best else [row]) is row

        return self._ranks.on_main(write)
