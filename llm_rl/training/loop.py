"""The training loop. Every rank runs all of it, and only the main rank writes files."""

import time

from llm_rl.algorithms.advantages import group_advantages
from llm_rl.distributed import interrupts
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.schedule import learning_rate
from llm_rl.learner.update import Learner
from llm_rl.planning.run_plan import RunPlan
from llm_rl.records import Row, rollouts_of, rollouts_to_train_on
from llm_rl.rollouts.batch_source import Batch, BatchSource
from llm_rl.runs.checkpoints import Progress
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.health import Health
from llm_rl.sampling.gap import check_sampler_gap
from llm_rl.training.checkpointer import Checkpointer
from llm_rl.training.display import ProgressDisplay
from llm_rl.training.recorder import Recorder, StepTimes


class Loop:
    """Each step takes a batch from the source, turns its rewards into advantages, and updates the policy."""

    def __init__(
        self,
        plan: RunPlan,
        ranks: Ranks,
        folder: RunFolder,
        learner: Learner,
        source: BatchSource,
        recorder: Recorder,
        display: ProgressDisplay,
        progress: Progress,
    ) -> None:
        """`progress` is where the run starts or resumes. The learner and the source must be at that step already."""
        self.plan = plan
        self.ranks = ranks
        self.learner = learner
        self.source = source
        self.recorder = recorder
        self.display = display
        self.progress = progress
        self.health = Health(ranks.on_main(lambda: folder.read("metrics")))
        self.checkpointer = Checkpointer(plan.recipe, ranks, folder, learner, source, progress)

    @property
    def last_step(self) -> int:
        """The final step. Resampling uses up data, which can lower it."""
        return self.plan.last_step(self.progress.step, self.progress.prompts_used)

    @property
    def is_finished(self) -> bool:
        return self.progress.step >= self.last_step

    def run(self, first_is_evaluated: bool) -> None:
        """Trains to the last step. `first_is_evaluated` says that the starting weights already have their score."""
        evaluates = not first_is_evaluated and self.plan.evaluates_after(self.progress.step, self.last_step)
        while evaluates or not self.is_finished:
            with self.checkpointer.saving_if_stopped("sampling", self.progress):
                self.ranks.on_each(interrupts.check)
                sync_started = time.perf_counter()
                self.source.advance_to(self.progress, self.last_step)
                sync_seconds = time.perf_counter() - sync_started
                if evaluates:
                    self.evaluate()
                if self.is_finished:
                    return
                sampling_started = time.perf_counter()
                batch = self.source.next_batch()
            row = self.step(batch, StepTimes(sync_seconds, sampling_started, update_started=time.perf_counter()))
            self.save_or_stop(row)
            evaluates = self.plan.evaluates_after(self.progress.step, self.last_step)

    def step(self, batch: Batch, times: StepTimes) -> Row:
        """Trains on one batch, logs the step, and returns its row of metrics."""
        recipe = self.plan.recipe
        step = self.progress.step + 1
        lr = learning_rate(recipe, step, self.last_step)
        self.health.report_reward_errors(batch.groups)

        groups = batch.trained_groups
        advantages = group_advantages([scored.rewards for scored in groups], recipe.algorithm.advantage)
        rollouts = rollouts_to_train_on(groups, advantages)
        probe, spare = rollouts_of(batch.probe), rollouts_of([batch.groups[0].group])  # for the sampler gap
        with self.checkpointer.saving_if_stopped("the update", self.progress):
            report = self.learner.update(rollouts, lr, probe, spare)
        check_sampler_gap(report.sampler_gap, report.scored_tokens, recipe.sampling)

        row = self.recorder.record_step(step, batch, advantages, rollouts, report.as_row() | {"lr": lr}, times)
        self.progress = Progress(
            step=step,
            optimizer_steps=self.learner.optimizer_steps,
            coefficients=self.learner.coefficients,
            **self.source.state_dict(),
        )
        # A step in which no reply got a reward has taught nothing, so a stopped run may repeat it.
        if row["reward"] is not None:
            self.checkpointer.resume_from = self.progress
        self.display.show_step(row, max(step, self.last_step))
        return row

    def save_or_stop(self, row: Row) -> None:
        """Saves the step that has this row if a checkpoint is due. Raises `TrainingError` if the run cannot learn."""
        self.health.observe(row)
        if reason := self.health.reason_to_stop(self.is_finished):
            self.checkpointer.save_and_fail(reason)
        if self.is_finished:
            self.checkpointer.resume_from = self.progress
        if self.is_finished or self.checkpointer.is_due(self.progress.step):
            self.checkpointer.save()

    def evaluate(self) -> None:
        """Scores the current weights on the held-out prompts, and saves them if they are the best so far."""
        step = self.progress.step
        groups = self.source.score_held_out()
        self.health.report_reward_errors(groups)
        row, is_best = self.recorder.record_evaluation(step, groups)
        self.display.show_evaluation(row)
        if is_best and step:
            was_saved = self.checkpointer.saved_step == step
            self.checkpointer.resume_from = self.progress
            self.checkpointer.save(as_best=True)
            if not was_saved:
                self.source.advance_to(self.progress, self.last_step)  # saving may have put the sampler to sleep
