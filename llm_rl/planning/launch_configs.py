"""The ranks that a launch would start, read from its `accelerate` config."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from llm_rl.config.recipe_files import shipped_folder
from llm_rl.distributed.ranks import Ranks, check_enough_gpus, default_device
from llm_rl.distributed.sharding import Sharding
from llm_rl.errors import InputError, briefly
from llm_rl.planning.memory_estimate import GIB


def planned_ranks(launch: str | None, processes: int | None, gpu_gib: float | None) -> Ranks:
    """Returns the main rank of a launch without starting it, for `llm-rl check`.

    The arguments are its --config_file, --num_processes and --gpu-memory. With none, it joins the current launch.
    """
    if processes == 0 or (gpu_gib is not None and not 1 <= gpu_gib < 1e6):
        raise InputError("--num_processes and --gpu-memory must be 1 or more.")
    if launch is None and processes is None and not gpu_gib:
        ranks = Ranks.join()
    else:
        environment, machines, size = _read_launch_config(launch) if launch else ({}, 1, 1)
        size = processes or size
        if size % machines:
            raise InputError(f"{launch} has {machines} machines, which cannot share {size} processes equally.")
        device = torch.device("cuda", 0) if gpu_gib else default_device()
        sharding = Sharding.from_environment(environment, size)
        ranks = Ranks(device, size=size, on_this_machine=size // machines, sharding=sharding)
    if gpu_gib:
        return replace(ranks, assumed_memory=int(gpu_gib * GIB))
    ranks.sharding.check_installed()
    if ranks.device.type == "cuda":
        check_enough_gpus(ranks.on_this_machine)
    return ranks


def _read_launch_config(path: str) -> tuple[dict[str, str], int, int]:
    """Returns the environment variables that accelerate would set, and the numbers of machines and processes."""
    from accelerate.commands.config.config_args import load_config_from_file

    if not Path(path).is_file():
        raise InputError(
            f"There is no launch config {path}. Correct --config_file; llm-rl's own are in {shipped_folder('launch')}."
        )
    try:
        config = load_config_from_file(os.fspath(path))
        kind = config.distributed_type.value
        deepspeed = config.deepspeed_config or {}
        environment = {f"ACCELERATE_USE_{kind}": "true"}
        for key in ("zero_stage", "offload_optimizer_device", "offload_param_device", "deepspeed_config_file"):
            if deepspeed.get(key) is not None:
                environment[f"ACCELERATE_DEEPSPEED_{key.removeprefix('deepspeed_').upper()}"] = str(deepspeed[key])
        return environment, max(int(config.num_machines), 1), 1 if kind == "NO" else max(int(config.num_processes), 1)
    except Exception as error:  # accelerate lets through whatever YAML or its own dataclass raises
        raise InputError(f"{path} is not an accelerate config: {briefly(error)}") from None
