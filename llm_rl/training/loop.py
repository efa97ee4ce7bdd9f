"""The training loop. Every rank runs all of it; only the main rank writes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch

from llm_rl.algorithms.advantages import count_with_advantage, group_advantages
from llm_rl.distributed import interrupts
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError, OutOfMemory, TrainingError
from llm_rl.evaluation.eval_requests import evaluation_requests
from llm_rl.evaluation.in_training import record_evaluation
from llm_rl.evaluation.run_log import EvaluationLog, best_of
from llm_rl.evaluation.scores import Scores
from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.schedule import learning_rate
from llm_rl.learner.update import Learner
from llm_rl.planning.out_of_memory import explaining_out_of_memory
from llm_rl.planning.run_plan import RunPlan
from llm_rl.records import Row, rollouts_of, rollouts_to_train_on
from llm_rl.rewards.time_limits import saving_if_stuck
from llm_rl.rollouts.collector import Batch, Collector
from llm_rl.runs.checkpoints import Progress, write_checkpoint
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.health import Health
from llm_rl.runs.retention import mark_saved_as_best, prune
from llm_rl.runs.rows import rollout_rows, training_summary
from llm_rl.runs.trackers import Trackers
from llm_rl.runs.trained_prompts import record_trained
from llm_rl.sampling.gap import check_sampler_gap
from llm_rl.training.display import ProgressDisplay

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        plan: RunPlan,
        ranks: Ranks,
        folder: RunFolder,
        learner: Learner,
        collector: Collector,
        display: ProgressDisplay,
        trackers: Trackers,
        progress: Progress,
    ) -> None:
        self.plan, self.recipe, self.ranks, self.folder = plan, plan.recipe, ranks, folder
        self.learner, self.collector, self.display, self.trackers = learner, collector, display, trackers
        self.health = Health(ranks.on_main(lambda: folder.read("metrics")))
        self.progress, self.saved_step, self.saved_at = progress, progress.step, time.monotonic()
        self.resume_from = progress
        """The last step in which a reply was scored. If the run stops, those after it are not spent."""

    @property
    def last_step(self) -> int:
        """The final step. Resampling uses up data, which can lower it."""
        return self.plan.last_step(self.progress.step, self.progress.prompts_used)

    def run(self, first_is_evaluated: bool) -> None:
        evaluates = not first_is_evaluated and self.plan.evaluates_after(self.progress.step, self.last_step)
        while evaluates or self.progress.step < self.last_step:
            with self.saving_if_stopped("sampling"):
                self.ranks.on_each(interrupts.check)
                started = time.perf_counter()
                self.collector.advance_to(self.progress, self.last_step)
                sync_seconds = time.perf_counter() - started
                if evaluates:
                    self.evaluate()
                if self.progress.step >= self.last_step:
                    return
                started = time.perf_counter()
                batch = self.collector.next_batch()
            self.health.observe(self.step(batch, sync_seconds, started))
            is_last = self.progress.step >= self.last_step
            if reason := self.health.reason_to_stop(is_last):
                self.stop(reason)
            self.resume_from = self.progress if is_last else self.resume_from
            if is_last or self.ranks.on_main(self.is_save_due):
                self.save()
            evaluates = self.plan.evaluates_after(self.progress.step, self.last_step)

    def step(self, batch: Batch, sync_seconds: float, started: float) -> Row:
        step, sampled = self.progress.step + 1, time.perf_counter()
        self.health.report_reward_errors(batch.groups)
        trained, lr = [batch.groups[index] for index in batch.trained], learning_rate(self.recipe, step, self.last_step)
        advantages = group_advantages([scored.rewards for scored in trained], self.recipe.algorithm.advantage)
        rollouts = rollouts_to_train_on(trained, advantages)
        probe = batch.probe or ([] if rollouts else [batch.groups[0].group])
        with self.saving_if_stopped("the update"):
            report = self.learner.update(rollouts, lr, rollouts_of(probe))
        check_sampler_gap(report.sampler_gap, report.scored_tokens, self.recipe.sampling)
        replies = list(rollout_rows(batch.groups, dict(zip(batch.trained, advantages, strict=True))))
        row = {"step": step, **training_summary(batch.groups), **batch.metrics, **report.as_row(), "lr": lr}
        row["pass_rate"] = Scores.of(replies, self.plan.grader.main_reward).pass_rate
        row["with_advantage"] = count_with_advantage(rollouts, self.recipe.algorithm) / len(replies)
        row["largest_advantage"] = max((abs(value) for group in advantages for value in group), default=None)
        row |= {"sync_seconds": sync_seconds, "sample_seconds": sampled - started}
        row |= {
            "update_seconds": time.perf_counter() - sampled,
            "peak_memory_gib": self.ranks.peak_memory_bytes / 2**30,
        }

        def write() -> Row:
            self.folder.write_rollouts(f"step-{step}", replies)
            record_trained(self.folder, step, (scored.group.prompt for scored in trained))
            row["step_seconds"] = sync_seconds + time.perf_counter() - started
            self.folder.append("metrics", row)
            self.trackers.log(row)
            return row

        row = self.ranks.on_main(write)
        prompts_seen, unfinished = self.collector.position
        self.progress = Progress(
            step, prompts_seen, self.learner.optimizer_steps, unfinished, self.learner.coefficients
        )
        self.resume_from = self.resume_from if row["reward"] is None else self.progress
        self.display.show_step(row, max(step, self.last_step))
        return row

    def evaluate(self) -> None:
        step, groups = (
            self.progress.step,
            self.collector.score(evaluation_requests(self.plan.eval_prompts, self.recipe)),
        )
        self.health.report_reward_errors(groups)

        def write() -> tuple[Row, bool]:
            best = EvaluationLog(self.folder).best()
            self.trackers.log(row := record_evaluation(self.plan, self.folder, step, groups), "eval/")
            return row, best_of([best, row] if best else [row]) is row

        row, is_best = self.ranks.on_main(write)
        self.display.show_evaluation(row)
        if is_best and step:
            self.resume_from, was_saved = self.progress, self.saved_step == step
            self.save(as_best=True)
            if not was_saved:
                self.collector.advance_to(self.progress, self.last_step)  # saving may have put the sampler to sleep

    def is_save_due(self) -> bool:
        config, step = self.recipe.run, self.progress.step
        by_steps = config.save_every and step % config.save_every == 0
        by_time = config.save_minutes and time.monotonic() - self.saved_at >= 60 * config.save_minutes
        return bool(by_steps or by_time)

    def save(self, as_best: bool = False) -> None:
        if self.saved_step < self.resume_from.step:
            self.write_checkpoint(as_best)
        self.ranks.on_main(self.prune)

    def write_checkpoint(self, as_best: bool) -> None:
        if self.ranks.sharding.stage:  # gathering shards needs memory that an awake sampler holds
            self.collector.release_memory()
        policy = self.learner.policy
        weights = self.learner.weights_to_save()
        state = {str(kind): self.learner.state(kind) for kind in STATE_KINDS}

        def save_model(path: Path) -> None:
            policy.save(path, weights)
            if as_best:
                mark_saved_as_best(path)

        with explaining_out_of_memory("saving", self.recipe):
            write = partial(write_checkpoint, self.folder, self.resume_from, save_model, state)
            self.ranks.on_main(write, weights, *state.values())
        self.saved_step, self.saved_at = self.resume_from.step, time.monotonic()

    def prune(self) -> None:
        best, policy = EvaluationLog(self.folder).best(), self.learner.policy
        rounds_weights = policy.model.dtype != torch.float32 and not policy.adapter
        prune(self.folder, self.recipe.run, best["step"] if best else None, rounds_weights)

    def stop(self, reason: str) -> None:
        self.save()
        if not self.saved_step:
            raise TrainingError(f"{reason}\nNothing has been trained, so the same command starts the run afresh.")
        raise TrainingError(f"{reason}\nStep {self.saved_step} is saved, and the same command goes on from there.")

    @contextmanager
    def saving_if_stopped(self, phase: str) -> Iterator[None]:
        """Saving needs the weights of a finished step, and all ranks at the same place."""
        is_alone = not self.ranks.sharding.stage
        try:
            with (
                saving_if_stuck(self.save) if is_alone else nullcontext(),
                explaining_out_of_memory(phase, self.learner.recipe),
            ):
                yield
        except BaseException as failure:
            if phase == "sampling":  # there, `Ranks` raises the failures that users are told of on all ranks
                is_shared = isinstance(failure, KeyboardInterrupt | InputError | TrainingError)
                can_save = is_alone or (is_shared and not isinstance(failure, OutOfMemory))
            else:
                is_whole = self.learner.optimizer_steps == self.progress.optimizer_steps
                can_save = is_alone and is_whole and not isinstance(failure, KeyboardInterrupt)
            if can_save and self.saved_step < self.resume_from.step:
                log.info("Saving step %d before stopping.", self.resume_from.step)
                self.save()
            if isinstance(failure, SystemExit):
                raise TrainingError(f"Something called sys.exit() during {phase}.") from failure
            raise
