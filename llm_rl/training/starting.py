"""Starting a run: everything that is checked, loaded and restored before the loop's first step."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing

from llm_rl.config.schema import Recipe
from llm_rl.distributed import interrupts
from llm_rl.distributed.ranks import Ranks
from llm_rl.evaluation.in_training import begin_evaluations, find_backlog, work_off
from llm_rl.learner.methods import check_method
from llm_rl.learner.update import Learner
from llm_rl.planning.disk_estimate import DiskEstimate
from llm_rl.planning.memory_estimate import MemoryEstimate
from llm_rl.planning.memory_settings import fitted_recipe, refitted_recipe
from llm_rl.planning.out_of_memory import explaining_out_of_memory
from llm_rl.planning.resuming import Past, announce, changed_settings, check_same_run, resumed_coefficients
from llm_rl.planning.run_plan import Rows, RunPlan, plan_run
from llm_rl.policy.model import load_policy
from llm_rl.rewards.building import GivenReward
from llm_rl.rollouts.collector import Collector
from llm_rl.runs.checkpoints import Progress, resume_point, state_reader
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.origin import start_record
from llm_rl.runs.retention import keep_for_good
from llm_rl.runs.trackers import Trackers
from llm_rl.runs.trained_prompts import record_not_held_out
from llm_rl.sampling.backends import choose_backend, start_sampler
from llm_rl.training.display import ProgressDisplay
from llm_rl.training.loop import Loop
from llm_rl.training.recorder import Recorder
from llm_rl.training.result import TrainingResult, read_result

log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe, rewards: Sequence[GivenReward] | None, dataset: Rows | None, eval_dataset: Rows | None
) -> TrainingResult:
    """Trains to the end of the run, and returns its result. Collective: call it on all ranks.

    If `run.dir` already holds this run, it resumes from the newest undamaged checkpoint.
    """
    ranks = Ranks.join()
    folder = RunFolder(recipe.run.dir)
    past = ranks.on_main(lambda: Past.of(folder))
    plan = plan_run(recipe, rewards, dataset, eval_dataset, **vars(past))
    with ExitStack() as stack:
        stack.callback(folder.release)
        _run(plan, ranks, folder, stack)
        ranks.on_main(lambda: keep_for_good(folder))
        ranks.on_main(folder.mark_finished)
        return ranks.on_main(lambda: read_result(folder))


def _run(plan: RunPlan, ranks: Ranks, folder: RunFolder, stack: ExitStack) -> None:
    """Sets the run up and trains. Whatever must be closed afterwards goes on `stack`."""
    check_method(plan.recipe, ranks)
    backend = choose_backend(plan.recipe, plan.model, ranks)
    progress = ranks.on_main(lambda: _claim(folder, plan))
    step = progress.step
    last_step = plan.last_step(step, progress.prompts_used)
    changes = ranks.on_main(lambda: changed_settings(folder, plan, step, last_step))
    backlog = ranks.on_main(lambda: find_backlog(plan, folder, step))
    is_evaluated = step > 0 and not backlog.outdated and ranks.on_main(lambda: folder.has_evaluation(step))
    if step >= last_step and not backlog and (is_evaluated or not plan.evaluates):
        log.warning("%s has finished %d steps. Raise run.steps to train further.", folder.path, step)
        return
    memory = MemoryEstimate.of(plan.recipe, plan.model, backend, ranks, plan.longest_rollout)
    ranks.on_main(lambda: DiskEstimate.of(plan, memory, folder, step, last_step).check())
    ranks.on_main(lambda: announce(changes, folder, plan, step, last_step))

    recipe = fitted_recipe(plan, backend, ranks)
    with explaining_out_of_memory("loading", recipe):
        policy = load_policy(plan.model, recipe, ranks)
        recipe = refitted_recipe(recipe, plan, backend, ranks, policy)
        start = ranks.on_main(lambda: start_record(plan.model))
        if recipe.memory.activation_checkpointing:
            policy.recompute_activations()
        sampler = stack.enter_context(closing(start_sampler(backend, policy, recipe, ranks, plan.longest_rollout)))
        learner = Learner(policy, recipe, ranks)
        collector = Collector(plan, ranks, sampler, policy.weights, progress)
        # A missing baseline needs the starting weights, so this comes before the checkpoint is restored.
        evaluations = work_off(backlog, plan, ranks, folder, collector)
        if step:
            learner.restore(state_reader(folder.checkpoint_path(step)), progress.optimizer_steps)
            learner.coefficients = resumed_coefficients(progress, learner.coefficients, changes)

    def begin() -> None:
        folder.begin(plan.identity(), start, plan.period(step + 1, last_step))
        begin_evaluations(plan, folder, backlog, evaluations)
        record_not_held_out(folder, plan.inherited_keys | plan.evaluation_set.overlap)

    ranks.on_main(begin)
    log.info(
        "%s steps %d to %d on %d prompts: %s, %s, %s sampler%s.",
        "Resuming with" if step else "Training", min(step + 1, last_step), last_step,
        plan.train_size, ranks.device.type, str(policy.model.dtype).removeprefix("torch."), backend,
        f", {ranks.sharding} on {ranks.size} ranks" if ranks.sharding.stage else "",
    )  # fmt: skip
    display = stack.enter_context(ProgressDisplay(step, last_step, visible=ranks.is_main))
    trackers = stack.enter_context(closing(Trackers(recipe, folder, step, ranks.is_main)))
    recorder = Recorder(plan, ranks, folder, trackers)
    with interrupts.deferring_signals():
        Loop(plan, ranks, folder, learner, collector, recorder, display, progress).run(is_evaluated)


def _claim(folder: RunFolder, plan: RunPlan) -> Progress:
    """Locks the folder for this process, and returns where its run resumes."""
    folder.claim()
    check_same_run(folder, plan)
    return resume_point(folder)
