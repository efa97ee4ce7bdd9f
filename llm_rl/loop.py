"""The training loop. Every rank runs all of it; only the main rank writes."""

import logging
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from transformers import TrainerState

from llm_rl.algorithms.advantages import group_advantages
from llm_rl.display import ProgressDisplay
from llm_rl.errors import TrainingError
from llm_rl.evaluation.held_out import evaluation_requests, evaluation_summary
from llm_rl.health import Health
from llm_rl.job import Job
from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.memory import should_recompute
from llm_rl.learner.schedule import learning_rate
from llm_rl.learner.update import Learner
from llm_rl.learner.zero import wants_deepspeed
from llm_rl.policy.model import load_policy
from llm_rl.ranks import Ranks
from llm_rl.records import Row, ScoredGroup, rollouts_of
from llm_rl.runs.checkpoints import Progress, read_progress, read_state, write_checkpoint
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.result import TrainingResult, read_result
from llm_rl.runs.rows import rollout_rows, training_summary
from llm_rl.sampling.backends import choose_backend, start_sampler
from llm_rl.sampling.gap import check_sampler_gap
from llm_rl.sampling.protocol import Request, Sampler, derive_seed

log = logging.getLogger(__name__)


def run_job(job: Job) -> TrainingResult:
    """Starts the run, or resumes it from its newest checkpoint."""
    recipe, ranks = job.recipe, Ranks.join()
    sharded, backend = wants_deepspeed(ranks), choose_backend(recipe, job.model, ranks)
    folder, identity = RunFolder(recipe.run.dir), job.identity()
    with ExitStack() as stack:
        stack.callback(folder.release)
        ranks.on_main(lambda: folder.claim(identity))
        saved = ranks.on_main(folder.checkpoint_steps)
        progress = read_progress(folder.checkpoint_path(saved[-1])) if saved else Progress()
        last_step = job.last_step(progress.step, progress.prompts_seen)
        if progress.step >= last_step:
            log.info("%s has finished %d steps. Raise run.steps to train further.", folder.path, progress.step)
            return read_result(folder)

        policy = load_policy(job.model, recipe, ranks)
        if should_recompute(recipe.memory, policy, ranks, job.longest_rollout):
            policy.recompute_activations()
        sampler = stack.enter_context(closing(start_sampler(backend, policy, recipe, ranks, job.longest_rollout)))
        learner = Learner(policy, recipe, ranks)
        if saved:
            learner.restore(partial(read_state, folder.checkpoint_path(progress.step)), progress.optimizer_steps)
        ranks.on_main(lambda: folder.begin(recipe, identity, progress.step))
        log.info(
            "%s steps %d to %d on %d prompts: %s, %s, %s sampler%s.",
            "Resuming with" if saved else "Training", progress.step + 1, last_step, job.train_size,
            ranks.device.type, str(policy.model.dtype).removeprefix("torch."), backend,
            f", ZeRO-2 on {ranks.size} ranks" if sharded else "",
        )  # fmt: skip
        display = stack.enter_context(ProgressDisplay(progress.step, last_step, visible=ranks.is_main))
        Loop(job, ranks, folder, learner, sampler, display).run(progress, last_step)
        return ranks.on_main(lambda: read_result(folder))


class Loop:
    def __init__(
        self, job: Job, ranks: Ranks, folder: RunFolder, learner: Learner, sampler: Sampler, display: ProgressDisplay
    ) -> None:
        self.job, self.recipe, self.ranks, self.folder = job, job.recipe, ranks, folder
        self.learner, self.sampler, self.display = learner, sampler, display
        self.health = Health()
        self.state = TrainerState()  # what reward functions written for TRL are shown

    def run(self, progress: Progress, last_step: int) -> None:
        config = self.recipe.run
        evaluates = bool(config.eval_every and self.job.eval_prompts)
        self.state.max_steps = last_step
        self.advance_to(progress)
        self.sync(progress.step)
        if evaluates and progress.step == 0:
            self.evaluate(0)
        for step in range(progress.step + 1, last_step + 1):
            row = self.step(step, progress.prompts_seen, learning_rate(self.recipe, step, last_step))
            prompts_seen = progress.prompts_seen + self.recipe.sampling.prompts_per_step
            self.advance_to(progress := Progress(step, prompts_seen, self.learner.optimizer_steps))
            if reason := self.health.reason_to_stop(row, is_last=step == last_step):
                self.save(progress)
                raise TrainingError(f"{reason}\nStep {step} is saved, and the same command goes on from there.")
            if evaluates and (step % config.eval_every == 0 or step == last_step):
                self.evaluate(step)
            if (config.save_every and step % config.save_every == 0) or step == last_step:
                self.save(progress)

    def advance_to(self, progress: Progress) -> None:
        self.state.global_step, self.state.epoch = progress.step, progress.prompts_seen / self.job.train_size

    def step(self, step: int, prompts_seen: int, lr: float) -> Row:
        config, started = self.recipe.sampling, time.perf_counter()
        requests = [
            Request(prompt, config.group_size, config.max_new_tokens, config.temperature, seed)
            for slot, prompt in enumerate(self.job.train_prompts(prompts_seen, config.prompts_per_step))
            for seed in [derive_seed(self.recipe.run.seed, step, slot)]
        ]
        groups = self.sample_and_score(requests)
        self.sampler.release_memory()
        sampled = time.perf_counter()

        advantages = group_advantages([scored.rewards for scored in groups], self.recipe.algorithm.advantage)
        report = self.learner.update(rollouts_of([scored.group for scored in groups], advantages), lr)
        check_sampler_gap(report.sampler_gap, report.scored_tokens, config)
        updated = time.perf_counter()

        self.sync(step)
        if self.ranks.is_main:
            self.folder.write_rollouts(f"step-{step}", rollout_rows(groups, advantages))
        row = {"step": step, **training_summary(groups), **asdict(report), "lr": lr}
        row |= {"sample_seconds": sampled - started, "update_seconds": updated - sampled}
        row["step_seconds"] = time.perf_counter() - started
        if self.ranks.is_main:
            self.folder.append("metrics", row)
        self.display.show_step(row)
        return row

    def sample_and_score(self, requests: list[Request]) -> list[ScoredGroup]:
        """Each rank does a share, and all end with every group."""
        sampled = self.sampler.sample(self.ranks.share_of(requests))
        groups = self.ranks.rejoin(self.job.grader.score(sampled, self.state))
        self.health.report_reward_errors(groups)
        return groups

    def sync(self, version: int) -> None:
        self.sampler.load_weights(self.learner.policy.weights(), version)

    def evaluate(self, step: int) -> None:
        groups = self.sample_and_score(evaluation_requests(self.job.eval_prompts, self.recipe))
        row = {"step": step, **evaluation_summary(groups, self.job.grader.main_reward)}
        if self.ranks.is_main:
            self.folder.write_rollouts(f"eval-{step}", rollout_rows(groups))
            self.folder.append("eval", row)
        self.display.show_evaluation(row)

    def save(self, progress: Progress) -> None:
        state = {str(kind): self.learner.state(kind) for kind in STATE_KINDS}
        if self.ranks.is_main:
            write_checkpoint(self.folder.checkpoint_path(progress.step), progress, self.learner.policy.save, state)
            self.folder.mark_saved()
        else:
            for tensors in state.values():
                deque(tensors, maxlen=0)  # gathering a sharded tensor takes every rank
