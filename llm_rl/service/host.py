"""The operator's settings: the service's folder, the models and rewards that it offers, and the devices for jobs."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llm_rl.config.recipe_files import load_recipe, parse_yaml, shipped_folder, shipped_recipes
from llm_rl.errors import InputError


@dataclass(frozen=True)
class Host:
    """What the service has to work with: its folder, its devices, and the models and rewards on offer."""

    folder: Path
    models: dict[str, str]
    """Maps each model name that a job may use to its `model.name`."""
    rewards: dict[str, str]
    """Maps each reward name that a job may use to its Python function."""
    device_sets: list[str]
    """Sets of GPUs such as "0,1", each of which runs one job. The empty string means all that the service sees."""
    launch: Path | None
    """The accelerate config for jobs, or None to run each job as one process."""
    run_folders: list[Path]
    """Folders of command-line runs, which the page shows too."""

    @classmethod
    def of(
        cls,
        folder: str,
        models: Sequence[str] = (),
        rewards: Sequence[str] = (),
        devices: Sequence[str] = (),
        launch: str | None = None,
        runs: Sequence[str] = (),
    ) -> "Host":
        """Returns the host for the options of `llm-rl serve`. Raises InputError for a bad one."""
        numbers = [number for each in devices for number in each.split(",")]
        if len(set(numbers)) < len(numbers) or not all(re.fullmatch(r"[\w-]+", number) for number in numbers):
            raise InputError("--devices takes sets of GPUs that do not overlap, such as: --devices 0,1 2,3")
        for name in runs:
            if not Path(name).expanduser().is_dir():
                raise InputError(f"There is no folder {name}. Correct --runs.")
        shipped = [load_recipe(name).model.name for name in shipped_recipes()]
        launch = launch or ("zero2" if len(numbers) > len(devices) else None)
        return cls(
            _absolute(folder),
            dict(map(_model, models or shipped)),
            dict(map(_reward, rewards)),
            list(devices) or [""],
            _launch_config(launch) if launch else None,
            [_absolute(name) for name in runs or ["runs"]],
        )

    @cached_property
    def has_gpu(self) -> bool:
        """Whether a job's torch will find a GPU. A subprocess checks, because the service never imports torch."""
        probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
        environment = os.environ | self.environment(self.device_sets[0])
        return bool(shutil.which("nvidia-smi")) and subprocess.run(probe, env=environment).returncode == 0

    def environment(self, devices: str) -> dict[str, str]:
        """Returns the environment variables that confine a job to these devices."""
        return {"CUDA_VISIBLE_DEVICES": devices} if devices else {}

    def job_folder(self, job_id: str) -> Path:
        return self.folder / "jobs" / job_id

    def launch_options(self, devices: str) -> list[str]:
        """Returns the options that describe the ranks, which both `accelerate launch` and `llm-rl check` take."""
        count = ["--num_processes", str(devices.count(",") + 1)] if devices else []
        return ["--config_file", str(self.launch), *count] if self.launch else []

    def command(self, devices: str, port: int) -> list[str]:
        """Returns the command that starts `llm-rl` on these devices. `port` is for the ranks' rendezvous."""
        launcher = ["-m", "accelerate.commands.launch", *self.launch_options(devices), "--main_process_port", str(port)]
        launcher += ["--gpu_ids", "all"] if devices else []  # a config's gpu_ids would replace the devices
        return [sys.executable, *(launcher if self.launch else ()), "-m", "llm_rl"]


def _absolute(name: str) -> Path:
    return Path(name).expanduser().resolve()


def _model(offer: str) -> tuple[str, str]:
    name, _, place = offer.partition("=")
    place = place or name
    if _absolute(place).is_dir():
        return name, str(_absolute(place))
    if place.startswith((".", "/", "~")):
        raise InputError(f"There is no model folder {place}. Correct --model.")
    return name, place


def _reward(offer: str) -> tuple[str, str]:
    name, _, reference = offer.rpartition("=")
    location, _, function = reference.rpartition(":")
    if not location or not function or (location.endswith(".py") and not _absolute(location).is_file()):
        raise InputError(f"--reward takes [NAME=]file.py:function, of a file that exists, or a module's (got {offer}).")
    return name or function, f"{_absolute(location) if location.endswith('.py') else location}:{function}"


def _launch_config(name: str) -> Path | None:
    """Returns the config's path, or None if it is for one process.

    One process runs without accelerate, which would give it no time to save when it is stopped.
    """
    for path in (_absolute(name), shipped_folder("launch") / f"{name}.yaml"):
        if path.is_file():
            config = parse_yaml(path.read_bytes(), str(path))
            if not isinstance(config, dict) or "distributed_type" not in config:
                raise InputError(f"{path} is not an accelerate config. Correct --launch.")
            return None if config["distributed_type"] in ("NO", False) else path
    raise InputError(f"There is no launch config {name}. Give --launch a file, or a shipped one's name such as zero2.")
