"""`llm-rl check`: all that can be known about a run without loading weights."""

from collections.abc import Iterator
from dataclasses import replace

from transformers import TrainerState

import reward_models
from llm_rl.config.schema import Recipe
from llm_rl.errors import InputError, printable
from llm_rl.learner.methods import check_method
from llm_rl.planning.disk_estimate import DiskEstimate
from llm_rl.planning.launch_configs import planned_ranks
from llm_rl.planning.memory_estimate import MemoryEstimate
from llm_rl.planning.memory_report import show_memory
from llm_rl.planning.resuming import Past, changed_settings, check_same_run
from llm_rl.planning.run_plan import RunPlan, plan_run
from llm_rl.records import Episode, Group
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.writable import check_writable
from llm_rl.sampling.backends import choose_backend
from reward_models.reasoning import outside_reasoning


def check_recipe(recipe: Recipe, launch: str | None, processes: int | None, gpu_gib: float | None) -> Iterator[str]:
    """Yields the lines of the report, and raises InputError at the first fault.

    `launch`, `processes` and `gpu_gib` are the command's --config_file, --num_processes and --gpu-memory.
    """
    ranks = planned_ranks(launch, processes, gpu_gib)
    folder = RunFolder(recipe.run.dir)
    past = Past.of(folder)
    plan = plan_run(recipe, **vars(past))
    check_method(recipe, ranks)
    backend = choose_backend(recipe, plan.model, ranks)
    check_same_run(folder, plan)
    check_writable(folder.path, "Set another run.dir.")
    estimate = MemoryEstimate.of(recipe, plan.model, backend, ranks, plan.longest_rollout)
    step = max(folder.checkpoint_steps(), default=0)
    last_step = plan.last_step(0, 0)
    changes = changed_settings(folder, plan, step, last_step)
    yield f"Model:    {recipe.model.name}, {estimate.parameters:,} parameters, {estimate.trained:,} trained"
    yield f"Data:     {plan.train_size:,} prompts to train on, {len(plan.eval_prompts):,} to evaluate on"
    names = ", ".join(reward.name for reward in plan.grader.rewards)
    yield f"Rewards:  {names}; main reward: {' or '.join(plan.main_rewards())}"
    yield f"Run:      {last_step:,} steps in {folder.path}" + (f", saved up to {step}" if step else "")
    yield from (f"          {printable(str(change))}" for change in changes)
    yield f"Launch:   {ranks.size} x {ranks.device.type}, {ranks.sharding}, {backend} sampler"
    yield from _show_a_prompt(plan)
    disk = DiskEstimate.of(plan, estimate, folder, step, last_step)
    yield from disk.lines()
    yield from show_memory(estimate)
    if not gpu_gib:  # otherwise the run is for another machine
        disk.check()


def _show_a_prompt(plan: RunPlan) -> Iterator[str]:
    """Yields the first prompt as the model will see it, and what the rewards give a made-up reply to it."""
    prompt = plan.prompt_source().peek()
    tokenizer = plan.model.tokenizer
    yield f"\nThe first prompt ({printable(prompt.origin)}, {len(prompt.token_ids)} tokens):\n"
    yield from (f"  | {printable(line)}" for line in tokenizer.decode(prompt.token_ids).split("\n"))
    weightless = [r for r in plan.grader.rewards if not isinstance(r.function, reward_models.LearnedReward)]
    reply = f"The answer is \\boxed{{{prompt.answer}}}." if prompt.answer else "Hello."
    if outside_reasoning(prompt.prefill)[1]:
        reply = f"</think>{reply}"
    token_ids = [*tokenizer.encode(reply, add_special_tokens=False), min(plan.model.stop_ids, default=0)]
    group = Group(prompt, [Episode(token_ids, [], "end_token")], 0)
    state = TrainerState(max_steps=plan.last_step(0, 0))
    (scored,) = replace(plan.grader, rewards=weightless).score([group], state)
    if failure := scored.failures[0]:
        raise InputError(f"{failure.message}\nIt was given the reply {reply!r}.")
    if weightless:
        scores = ", ".join(f"{name} {scores[0]}" for name, scores in scored.scores.items())
        yield f"\nThe reply '{printable(reply)}' scores: {scores}"
