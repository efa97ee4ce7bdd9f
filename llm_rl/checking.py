"""`llm-rl check`: all that can be known about a run without loading weights."""

import os
from collections.abc import Iterator
from dataclasses import replace

from transformers import TrainerState

import reward_models
from llm_rl.config import Recipe
from llm_rl.disk import DiskPlan, nearest_existing
from llm_rl.errors import InputError
from llm_rl.footprint import Footprint
from llm_rl.job import Job, prepare_job
from llm_rl.launch_configs import planned_ranks
from llm_rl.learner.methods import choose_learner
from llm_rl.memory_report import show_memory
from llm_rl.records import Completion, Group
from llm_rl.resuming import Past, changed_settings, check_same_run
from llm_rl.runs.folder import RunFolder
from llm_rl.sampling.backends import choose_backend
from llm_rl.text import printable
from reward_models.reasoning import outside_reasoning


def check_recipe(recipe: Recipe, launch: str | None, processes: int | None, gpu_gib: float | None) -> Iterator[str]:
    ranks, folder = planned_ranks(launch, processes, gpu_gib), RunFolder(recipe.run.dir)
    past = Past.of(folder)
    job = prepare_job(recipe, **vars(past))
    choose_learner(recipe, ranks)
    backend = choose_backend(recipe, job.model, ranks)
    check_same_run(folder, job)
    existing = nearest_existing(folder.path)
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"Cannot write to {folder.path}. Set another run.dir.")
    footprint = Footprint.of(recipe, job.model, backend, ranks, job.longest_rollout)
    step, last_step = max(folder.checkpoint_steps(), default=0), job.last_step(0, 0)
    changes = changed_settings(folder, job, step, last_step)
    yield f"Model:    {recipe.model.name}, {footprint.parameters:,} parameters, {footprint.trained:,} trained"
    yield f"Data:     {job.train_size:,} prompts to train on, {len(job.eval_prompts):,} to evaluate on"
    names = ", ".join(reward.name for reward in job.grader.rewards)
    yield f"Rewards:  {names}; main reward: {' or '.join(job.main_rewards())}"
    yield f"Run:      {last_step:,} steps in {folder.path}" + (f", saved up to {step}" if step else "")
    yield from (f"          {printable(str(change))}" for change in changes)
    yield f"Launch:   {ranks.size} x {ranks.device.type}, {ranks.sharding}, {backend} sampler"
    yield from _show_a_prompt(job)
    disk = DiskPlan.of(job, footprint, folder, step, last_step)
    yield from disk.lines()
    yield from show_memory(footprint)
    if not gpu_gib:  # otherwise the run is for another machine
        disk.check()


def _show_a_prompt(job: Job) -> Iterator[str]:
    (prompt,), tokenizer = job.train_prompts([0]), job.model.tokenizer
    yield f"\nThe first prompt ({printable(prompt.origin)}, {len(prompt.token_ids)} tokens):\n"
    yield from (f"  | {printable(line)}" for line in tokenizer.decode(prompt.token_ids).split("\n"))
    weightless = [r for r in job.grader.rewards if not isinstance(r.function, reward_models.LearnedReward)]
    reply = f"The answer is \\boxed{{{prompt.answer}}}." if prompt.answer else "Hello."
    if outside_reasoning(prompt.prefill)[1]:
        reply = f"</think>{reply}"
    token_ids = [*tokenizer.encode(reply, add_special_tokens=False), min(job.model.stop_ids, default=0)]
    group, state = Group(prompt, [Completion(token_ids, [], False)], 0), TrainerState(max_steps=job.last_step(0, 0))
    (scored,) = replace(job.grader, rewards=weightless).score([group], state)
    if failure := scored.failures[0]:
        raise InputError(f"{failure.message}\nIt was given the reply {reply!r}.")
    if weightless:
        scores = ", ".join(f"{name} {scores[0]}" for name, scores in scored.scores.items())
        yield f"\nThe reply '{printable(reply)}' scores: {scores}"
