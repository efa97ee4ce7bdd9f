"""The training loop. Every rank runs all of it; only the main rank writes."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from llm_rl import interrupts
from llm_rl.algorithms.advantages import group_advantages
from llm_rl.display import ProgressDisplay
from llm_rl.errors import InputError, OutOfMemory, TrainingError
from llm_rl.evaluation.held_out import evaluation_requests, evaluation_summary
from llm_rl.feed import Batch, Feed
from llm_rl.health import Health
from llm_rl.job import Job
from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.methods import choose_learner
from llm_rl.learner.schedule import learning_rate
from llm_rl.learner.update import Learner
from llm_rl.memory import explaining_out_of_memory, fitted_recipe
from llm_rl.policy.model import load_policy
from llm_rl.ranks import Ranks
from llm_rl.records import Row, rollouts_of
from llm_rl.runs.checkpoints import Progress, keep_newest, resume_point, state_reader, write_checkpoint
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.result import TrainingResult, read_result
from llm_rl.runs.rows import rollout_rows, training_summary
from llm_rl.runs.trackers import Trackers
from llm_rl.sampling.backends import choose_backend, start_sampler
from llm_rl.sampling.gap import check_sampler_gap
from llm_rl.server_feed import ServerFeed

log = logging.getLogger(__name__)


def run_job(job: Job) -> TrainingResult:
    """Starts the run, or resumes it from its newest whole checkpoint."""
    ranks, folder, identity = Ranks.join(), RunFolder(job.recipe.run.dir), job.identity()
    learner_type, backend = choose_learner(job.recipe, ranks), choose_backend(job.recipe, job.model, ranks)
    with ExitStack() as stack:
        stack.callback(folder.release)
        ranks.on_main(lambda: folder.claim(identity))
        progress = ranks.on_main(lambda: resume_point(folder))
        last_step = job.last_step(progress.step, progress.prompts_used)
        evaluated = progress.step > 0 and ranks.on_main(lambda: folder.has_evaluation(progress.step))
        if progress.step >= last_step and (evaluated or not job.evaluates_after(progress.step, last_step)):
            log.info("%s has finished %d steps. Raise run.steps to train further.", folder.path, progress.step)
            return ranks.on_main(lambda: read_result(folder))

        recipe = fitted_recipe(job, backend, ranks)
        with explaining_out_of_memory("loading", recipe):
            policy = load_policy(job.model, recipe, ranks)
            if recipe.memory.activation_checkpointing:
                policy.recompute_activations()
            sampler = stack.enter_context(closing(start_sampler(backend, policy, recipe, ranks, job.longest_rollout)))
            learner = learner_type(policy, recipe, ranks)
            if progress.step:
                learner.restore(state_reader(folder.checkpoint_path(progress.step)), progress.optimizer_steps)
                learner.coefficients |= progress.coefficients
        ranks.on_main(lambda: folder.begin(job.recipe, identity, progress.step, last_step))
        log.info(
            "%s steps %d to %d on %d prompts: %s, %s, %s sampler%s.",
            "Resuming with" if progress.step else "Training", min(progress.step + 1, last_step), last_step,
            job.train_size, ranks.device.type, str(policy.model.dtype).removeprefix("torch."), backend,
            f", {ranks.sharding} on {ranks.size} ranks" if ranks.sharding.stage else "",
        )  # fmt: skip
        feed = (ServerFeed if backend == "server" else Feed)(job, ranks, sampler, policy.weights, progress)
        display = stack.enter_context(ProgressDisplay(progress.step, last_step, visible=ranks.is_main))
        trackers = stack.enter_context(closing(Trackers(recipe, folder, progress.step, ranks.is_main)))
        with interrupts.deferring_signals():
            Loop(job, ranks, folder, learner, feed, display, trackers, progress).run(evaluated)
        return ranks.on_main(lambda: read_result(folder))


class Loop:
    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        folder: RunFolder,
        learner: Learner,
        feed: Feed,
        display: ProgressDisplay,
        trackers: Trackers,
        progress: Progress,
    ) -> None:
        self.job, self.recipe, self.ranks, self.folder = job, job.recipe, ranks, folder
        self.learner, self.feed, self.display, self.trackers, self.health = learner, feed, display, trackers, Health()
        self.progress, self.saved_step, self.saved_at = progress, progress.step, time.monotonic()

    @property
    def last_step(self) -> int:
        """It comes nearer when refills use up the passes over the data."""
        return self.job.last_step(self.progress.step, self.progress.prompts_used)

    def run(self, first_is_evaluated: bool) -> None:
        evaluates = not first_is_evaluated and self.job.evaluates_after(self.progress.step, self.last_step)
        while evaluates or self.progress.step < self.last_step:
            with self.saving_if_stopped("sampling"):
                self.ranks.on_each(interrupts.check)
                started = time.perf_counter()
                self.feed.advance_to(self.progress, self.last_step)
                sync_seconds = time.perf_counter() - started
                if evaluates:
                    self.evaluate()
                if self.progress.step >= self.last_step:
                    return
                started = time.perf_counter()
                batch = self.feed.next_batch()
            row = self.step(batch, sync_seconds, started)
            if reason := self.health.reason_to_stop(row, is_last=self.progress.step >= self.last_step):
                self.save()
                raise TrainingError(f"{reason}\nStep {row['step']} is saved, and the same command goes on from there.")
            if self.ranks.on_main(self.is_save_due):
                self.save()
            evaluates = self.job.evaluates_after(self.progress.step, self.last_step)

    def step(self, batch: Batch, sync_seconds: float, started: float) -> Row:
        step, sampled = self.progress.step + 1, time.perf_counter()
        self.health.report_reward_errors(batch.groups)
        trained, lr = [batch.groups[index] for index in batch.trained], learning_rate(self.recipe, step, self.last_step)
        groups, rewards = [scored.group for scored in trained], [scored.rewards for scored in trained]
        advantages = group_advantages(rewards, self.recipe.algorithm.advantage)
        probe = batch.probe or ([] if trained else [batch.groups[0].group])
        with self.saving_if_stopped("the update"):
            report = self.learner.update(rollouts_of(groups, advantages, rewards), lr, rollouts_of(probe))
        check_sampler_gap(report.sampler_gap, report.scored_tokens, self.recipe.sampling)
        row = {"step": step, **training_summary(batch.groups), **batch.metrics, **report.as_row(), "lr": lr}
        row |= {"sync_seconds": sync_seconds, "sample_seconds": sampled - started}
        row |= {
            "update_seconds": time.perf_counter() - sampled,
            "peak_memory_gib": self.ranks.peak_memory_bytes / 2**30,
        }

        def write() -> Row:
            by_group = dict(zip(batch.trained, advantages, strict=True))
            self.folder.write_rollouts(f"step-{step}", rollout_rows(batch.groups, by_group))
            row["step_seconds"] = sync_seconds + time.perf_counter() - started
            self.folder.append("metrics", row)
            self.trackers.log(row)
            return row

        row = self.ranks.on_main(write)
        prompts_seen, unfinished = self.feed.position
        self.progress = Progress(
            step, prompts_seen, self.learner.optimizer_steps, unfinished, self.learner.coefficients
        )
        self.display.show_step(row, max(step, self.last_step))
        return row

    def evaluate(self) -> None:
        step, groups = self.progress.step, self.feed.score(evaluation_requests(self.job.eval_prompts, self.recipe))
        self.health.report_reward_errors(groups)
        row = {"step": step, **evaluation_summary(groups, self.job.grader.main_reward)}

        def write() -> None:
            self.folder.write_rollouts(f"eval-{step}", rollout_rows(groups))
            self.folder.append("eval", row)
            self.trackers.log(row, "eval/")

        self.ranks.on_main(write)
        self.display.show_evaluation(row)

    def is_save_due(self) -> bool:
        config, step = self.recipe.run, self.progress.step
        by_steps = config.save_every and step % config.save_every == 0
        by_time = config.save_minutes and time.monotonic() - self.saved_at >= 60 * config.save_minutes
        return bool(by_steps or by_time or step >= self.last_step)

    def save(self) -> None:
        if self.saved_step == self.progress.step:
            return
        policy = self.learner.policy
        weights, state = policy.weights(), {str(kind): self.learner.state(kind) for kind in STATE_KINDS}

        def write() -> None:
            write_checkpoint(self.folder, self.progress, lambda path: policy.save(path, weights), state)
            keep_newest(self.folder, self.recipe.run.keep_checkpoints)

        with explaining_out_of_memory("saving", self.recipe):
            self.ranks.on_main(write, weights, *state.values())
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()

    @contextmanager
    def saving_if_stopped(self, phase: str) -> Iterator[None]:
        """Saving needs the weights of a finished step, and all ranks at the same place."""
        try:
            with explaining_out_of_memory(phase, self.learner.recipe):
                yield
        except (KeyboardInterrupt, InputError, TrainingError) as failure:
            if isinstance(failure, OutOfMemory):
                is_whole = self.learner.optimizer_steps == self.progress.optimizer_steps
                can_save = is_whole and not self.ranks.sharding.stage
            else:
                can_save = phase == "sampling"  # there, `Ranks` raises these on all
            if can_save and self.saved_step < self.progress.step:
                log.info("Saving step %d before stopping.", self.progress.step)
                self.save()
            raise
