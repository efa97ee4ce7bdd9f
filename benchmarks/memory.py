"""Compares `llm-rl check`'s estimate of memory with the peak of a real run of two steps.

    python -m benchmarks.memory [--large] [CASE ...]

The model has random weights, in SmolLM2-135M's shape on a CPU and Qwen2.5-0.5B's on a GPU, so nothing is downloaded.
With --large it has Qwen3-1.7B's sizes, and a step needs more cache than an 80 GB GPU has room for.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.isolation import in_fresh_process
from benchmarks.synthetic import save_random_model
from llm_rl.config.recipe_files import load_recipe, write_recipe
from llm_rl.planning.launch_configs import planned_ranks
from llm_rl.planning.memory_estimate import GIB, MemoryEstimate
from llm_rl.planning.memory_settings import fitted
from llm_rl.planning.run_plan import plan_run
from llm_rl.runs.folder import RunFolder
from llm_rl.sampling.backends import choose_backend

_LAUNCH = Path(__file__).parents[1] / "launch"
_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
)  # fmt: skip
_SHAPES = {
    "cpu": (49_152, 576, 1536, 30, 9, 3),
    "cuda": (151_936, 896, 4864, 24, 14, 2),
    "large": (151_936, 2048, 6144, 28, 16, 8),
}
_SAMPLING = {
    "cpu": {"prompts_per_step": 4, "max_new_tokens": 64},
    "cuda": {"prompts_per_step": 16},
    "large": {"prompts_per_step": 64, "max_new_tokens": 1024},
}
CASES = {
    "full": ("single-gpu", []),
    "lora": ("single-gpu", ["model.lora={rank: 16}"]),
    "checkpointing": ("single-gpu", ["memory.activation_checkpointing=true", "algorithm.kl.coef=0"]),
    "vllm": ("single-gpu", ["sampling.backend=vllm"]),
    "zero2": ("zero2", []),
    "zero3": ("zero3", []),
    "zero3-offload": ("zero3-offload", []),
}


def mixed_rewards(completions: Sequence[Any]) -> list[float]:
    """A reward that alternates between 0 and 1, so that every group has a gradient."""
    return [float(index % 2) for index in range(len(completions))]


def measure(case: str, folder: Path, scale: str) -> dict[str, Any]:
    """Trains for two steps in one of the `CASES`, and returns the estimated and the measured peak."""
    launch_name, overrides = CASES[case]
    launch = str(_LAUNCH / f"{launch_name}.yaml")
    count = 1 if case in ("full", "lora", "checkpointing", "vllm") else min(torch.cuda.device_count() or 2, 2)
    with tempfile.TemporaryDirectory() as run:
        settings = {
            "model": {"name": str(folder / "model")},
            "data": {"train": str(folder / "data.jsonl")},
            "rewards": [{"type": "python", "function": "benchmarks.memory:mixed_rewards"}],
            "sampling": {"backend": "embedded", **_SAMPLING[scale]},
            "run": {"dir": run, "steps": 2},
        }
        write_recipe(recipe := load_recipe(settings, overrides), folder / "recipe.yaml")
        plan = plan_run(recipe)
        ranks = planned_ranks(launch, count, None)
        backend = choose_backend(recipe, plan.model, ranks)
        estimate = fitted(MemoryEstimate.of(recipe, plan.model, backend, ranks, plan.longest_rollout))
        accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", launch]
        options = ["--num_processes", str(count), "--main_process_port", "0"]
        command = [*accelerate, *options, "-m", "llm_rl", "train", str(folder / "recipe.yaml")]
        subprocess.run(command, check=True, stdout=sys.stderr)
        last = RunFolder(run).read("metrics")[-1]
    # On a GPU, the measured peak counts only tensors, so the CUDA runtime is taken out of the estimate.
    estimated = (estimate.peak - (estimate.always()["runtime"] if ranks.device.type == "cuda" else 0)) / GIB
    measured = last["peak_memory_gib"]
    figures = {"estimate_gib": estimated, "measured_gib": measured, "error": estimated / measured - 1}
    figures["sampler_share"] = estimate.share
    figures |= {key: last[key] for key in ("sampler_gap", "step_seconds")}
    return {"case": case, "ranks": count, **{key: round(value, 3) for key, value in figures.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--large", action="store_true", help="fill the sampler's automatic share of a GPU")
    arguments = parser.parse_args()
    scale = "large" if arguments.large else "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shape = dict(zip(_KEYS, _SHAPES[scale], strict=True))
        in_fresh_process(partial(save_random_model, str(folder / "model"), shape))
        rows = (json.dumps({"prompt": "1 " * number + "a " * (100 - number)}) + "\n" for number in range(64))
        (folder / "data.jsonl").write_text("".join(rows))
        for case in arguments.cases or CASES:
            print(json.dumps(measure(case, folder, scale)), flush=True)


if __name__ == "__main__":
    main()
