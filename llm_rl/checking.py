"""`llm-rl check`: all that can be known about a run without loading weights."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import reward_models
from llm_rl.config import Recipe
from llm_rl.errors import InputError, briefly
from llm_rl.footprint import GIB, Footprint
from llm_rl.job import Job, prepare_job
from llm_rl.learner.methods import choose_learner
from llm_rl.memory import fitted, remedies
from llm_rl.ranks import Ranks, check_enough_gpus, default_device
from llm_rl.records import Completion, Group
from llm_rl.runs.folder import RunFolder
from llm_rl.sampling.backends import choose_backend
from llm_rl.sharding import Sharding
from llm_rl.text import printable


def check_recipe(recipe: Recipe, launch: str | None, processes: int | None, gpu_gib: float | None) -> Iterator[str]:
    ranks, job, folder = planned_ranks(launch, processes, gpu_gib), prepare_job(recipe), RunFolder(recipe.run.dir)
    choose_learner(recipe, ranks)
    backend = choose_backend(recipe, job.model, ranks)
    folder.check(job.identity())
    existing = next(path for path in (folder.path.absolute(), *folder.path.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"Cannot write to {folder.path}. Set another run.dir.")
    footprint = Footprint.of(recipe, job.model, backend, ranks, job.longest_rollout)
    saved = folder.checkpoint_steps()
    yield f"Model:    {recipe.model.name}, {footprint.parameters:,} parameters, {footprint.trained:,} trained"
    yield f"Data:     {job.train_size:,} prompts to train on, {len(job.eval_prompts):,} to evaluate on"
    yield f"Run:      {job.last_step(0, 0):,} steps in {folder.path}" + (f", saved up to {saved[-1]}" if saved else "")
    yield f"Launch:   {ranks.size} x {ranks.device.type}, {ranks.sharding}, {backend} sampler"
    yield from _show_a_prompt(job)
    yield from _show_memory(footprint)


def planned_ranks(launch: str | None, processes: int | None, gpu_gib: float | None) -> Ranks:
    if processes == 0 or (gpu_gib is not None and not 1 <= gpu_gib < 1e6):
        raise InputError("--num_processes and --gpu-memory must be 1 or more.")
    if launch is None and processes is None:
        ranks = Ranks.join()
    else:
        environment, machines, size = _read_launch_config(launch) if launch else ({}, 1, 1)
        size = processes or size
        if size % machines:
            raise InputError(f"{launch} has {machines} machines, which cannot share {size} processes equally.")
        sharding = Sharding.from_environment(environment, size)
        ranks = Ranks(default_device(), size=size, on_this_machine=size // machines, sharding=sharding)
    if gpu_gib:
        return replace(ranks, device=torch.device("cuda", 0), assumed_memory=int(gpu_gib * GIB))
    ranks.sharding.check_installed()
    if ranks.device.type == "cuda":
        check_enough_gpus(ranks.on_this_machine)
    return ranks


def _read_launch_config(path: str) -> tuple[dict[str, str], int, int]:
    """The environment that accelerate would make of it, its machines, and its processes."""
    from accelerate.commands.config.config_args import load_config_from_file

    if not Path(path).is_file():
        raise InputError(f"There is no launch config {path}. Correct --config_file.")
    try:
        config = load_config_from_file(os.fspath(path))
        kind, deepspeed = config.distributed_type.value, config.deepspeed_config or {}
        environment = {f"ACCELERATE_USE_{kind}": "true"}
        for key in ("zero_stage", "offload_optimizer_device", "offload_param_device", "deepspeed_config_file"):
            if deepspeed.get(key) is not None:
                environment[f"ACCELERATE_DEEPSPEED_{key.removeprefix('deepspeed_').upper()}"] = str(deepspeed[key])
        return environment, max(int(config.num_machines), 1), 1 if kind == "NO" else max(int(config.num_processes), 1)
    except Exception as error:  # accelerate lets through whatever YAML or its own dataclass raises
        raise InputError(f"{path} is not an accelerate config: {briefly(error)}") from None


def _show_a_prompt(job: Job) -> Iterator[str]:
    (prompt,), tokenizer = job.train_prompts([0]), job.model.tokenizer
    yield f"\nThe first prompt ({printable(prompt.origin)}, {len(prompt.token_ids)} tokens):\n"
    yield from (f"  | {printable(line)}" for line in tokenizer.decode(prompt.token_ids).split("\n"))
    weightless = [r for r in job.grader.rewards if not isinstance(r.function, reward_models.LearnedReward)]
    reply = f"The answer is \\boxed{{{prompt.answer}}}." if prompt.answer else "Hello."
    token_ids = [*tokenizer.encode(reply, add_special_tokens=False), min(job.model.stop_ids, default=0)]
    (scored,) = replace(job.grader, rewards=weightless).score([Group(prompt, [Completion(token_ids, [], False)], 0)])
    if error := scored.notes[0].get("error"):
        raise InputError(f"{error}\nIt was given the reply {reply!r}.")
    if weightless:
        scores = ", ".join(f"{name} {scores[0]}" for name, scores in scored.scores.items())
        yield f"\nThe reply '{printable(reply)}' scores: {scores}"


def _show_memory(open_footprint: Footprint) -> Iterator[str]:
    footprint = fitted(open_footprint)
    memory, ranks = footprint.recipe.memory, footprint.ranks
    yield (
        f"\nMemory of each rank, in GiB, with memory.micro_batch_tokens={memory.micro_batch_tokens} and "
        f"memory.activation_checkpointing={str(memory.activation_checkpointing).lower()}:\n"
    )
    phases = {"": footprint.always(), " while sampling": footprint.sampling(), " in the update": footprint.update()}
    for phase, parts in phases.items():
        yield from (f"  {name + phase:<36}{size / GIB:8.2f}" for name, size in parts.items())
    yield f"  {'peak':<36}{footprint.peak / GIB:8.2f} of {ranks.memory_bytes / GIB:.1f}"
    if ranks.device.type == "cuda" and footprint.on_host():
        yield f"  {'offloaded to the host':<36}{footprint.on_host() / GIB:8.2f}"
    if not footprint.fits:
        cause = "It will not fit" if footprint.sampler_fits else "vLLM will not fit in sampling.memory_share"
        changes = [
            f"\n  {change:<44}{after.peak / GIB:6.1f} GiB{', fits' if after.fits else ''}"
            for change, after in remedies(open_footprint)
        ]
        raise InputError(f"{cause}. " + (f"These help:{''.join(changes)}" if changes else "Use more or larger GPUs."))
