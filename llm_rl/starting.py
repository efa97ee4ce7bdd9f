"""From a recipe to a running loop: all that is checked, loaded and restored before the first step."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing

from llm_rl import interrupts
from llm_rl.config import Recipe
from llm_rl.disk import DiskPlan
from llm_rl.display import ProgressDisplay
from llm_rl.evaluation.in_training import begin_evaluations, find_backlog, work_off
from llm_rl.feed import Feed
from llm_rl.footprint import Footprint
from llm_rl.job import Job, Rows, prepare_job
from llm_rl.learner.methods import choose_learner
from llm_rl.loop import Loop
from llm_rl.memory import explaining_out_of_memory, fitted_recipe, refitted_recipe
from llm_rl.policy.model import load_policy
from llm_rl.ranks import Ranks
from llm_rl.resuming import Past, announce, changed_settings, check_same_run, steered_coefficients
from llm_rl.rewards.building import GivenReward
from llm_rl.runs.checkpoints import Progress, resume_point, state_reader
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.origin import start_record
from llm_rl.runs.result import TrainingResult, read_result
from llm_rl.runs.retention import keep_for_good
from llm_rl.runs.trackers import Trackers
from llm_rl.runs.trained_prompts import inherited_keys, record_not_held_out
from llm_rl.sampling.backends import choose_backend, start_sampler
from llm_rl.server_feed import ServerFeed

log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe, rewards: Sequence[GivenReward] | None, dataset: Rows | None, eval_dataset: Rows | None
) -> TrainingResult:
    """Starts the run, or resumes it from its newest whole checkpoint."""
    ranks, folder = Ranks.join(), RunFolder(recipe.run.dir)
    past = ranks.on_main(lambda: Past.of(folder))
    job = prepare_job(recipe, rewards, dataset, eval_dataset, **vars(past))
    with ExitStack() as stack:
        stack.callback(folder.release)
        _run(job, ranks, folder, stack)
        ranks.on_main(lambda: keep_for_good(folder))
        ranks.on_main(folder.mark_finished)
        return ranks.on_main(lambda: read_result(folder))


def _run(job: Job, ranks: Ranks, folder: RunFolder, stack: ExitStack) -> None:
    learner_type, backend = choose_learner(job.recipe, ranks), choose_backend(job.recipe, job.model, ranks)
    progress = ranks.on_main(lambda: _claim(folder, job))
    step, last_step = progress.step, job.last_step(progress.step, progress.prompts_used)
    changes = ranks.on_main(lambda: changed_settings(folder, job, step, last_step))
    backlog = ranks.on_main(lambda: find_backlog(job, folder, step))
    is_evaluated = step > 0 and not backlog.outdated and ranks.on_main(lambda: folder.has_evaluation(step))
    if step >= last_step and not backlog and (is_evaluated or not job.evaluates):
        log.warning("%s has finished %d steps. Raise run.steps to train further.", folder.path, step)
        return
    footprint = Footprint.of(job.recipe, job.model, backend, ranks, job.longest_rollout)
    ranks.on_main(lambda: DiskPlan.of(job, footprint, folder, step, last_step).check())
    ranks.on_main(lambda: announce(changes, folder, job, step, last_step))

    recipe = fitted_recipe(job, backend, ranks)
    with explaining_out_of_memory("loading", recipe):
        policy = load_policy(job.model, recipe, ranks)
        recipe = refitted_recipe(recipe, job, backend, ranks, policy)
        start = ranks.on_main(lambda: start_record(job.model))
        if recipe.memory.activation_checkpointing:
            policy.recompute_activations()
        sampler = stack.enter_context(closing(start_sampler(backend, policy, recipe, ranks, job.longest_rollout)))
        learner = learner_type(policy, recipe, ranks)
        feed = (ServerFeed if backend == "server" else Feed)(job, ranks, sampler, policy.weights, progress)
        evaluations = work_off(backlog, job, ranks, folder, feed)
        if step:
            learner.restore(state_reader(folder.checkpoint_path(step)), progress.optimizer_steps)
            learner.coefficients = steered_coefficients(progress, learner.coefficients, changes)

    def begin() -> None:
        folder.begin(job.identity(), start, job.period(step + 1, last_step))
        begin_evaluations(job, folder, backlog, evaluations)
        record_not_held_out(folder, inherited_keys(job.recipe.model.name) | job.evaluation_set.overlap)

    ranks.on_main(begin)
    log.info(
        "%s steps %d to %d on %d prompts: %s, %s, %s sampler%s.",
        "Resuming with" if step else "Training", min(step + 1, last_step), last_step,
        job.train_size, ranks.device.type, str(policy.model.dtype).removeprefix("torch."), backend,
        f", {ranks.sharding} on {ranks.size} ranks" if ranks.sharding.stage else "",
    )  # fmt: skip
    display = stack.enter_context(ProgressDisplay(step, last_step, visible=ranks.is_main))
    trackers = stack.enter_context(closing(Trackers(recipe, folder, step, ranks.is_main)))
    with interrupts.deferring_signals():
        Loop(job, ranks, folder, learner, feed, display, trackers, progress).run(is_evaluated)


def _claim(folder: RunFolder, job: Job) -> Progress:
    folder.claim()
    check_same_run(folder, job)
    return resume_point(folder)
