"""Times three updates against TRL, and the embedded sampler against transformers' `generate`, on one GPU.

    python -m benchmarks.gpu

The model has random weights in Qwen2.5-1.5B's shape and the rollouts are random, so nothing is downloaded.
Each result is printed as a line of JSON as soon as it is known.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from benchmarks.contest import Settings, Sweep, contest, ranked, sweep_summary, try_trl
from benchmarks.floors import measure_ceilings, sampling_floor, update_floor
from benchmarks.isolation import on_emptied_gpu
from benchmarks.sampling import time_embedded, time_generate
from benchmarks.sides import Batch, time_ours
from benchmarks.synthetic import Lengths, random_groups, save_random_model
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.description import compute_dtype, describe_model

Row = dict[str, Any]

_FLAT_SHARE = 0.4
_WEIGHTS = ("bfloat16", "float32")


@dataclass(frozen=True)
class Scale:
    """The sizes of the model and the batches. `matrix_side` is for measuring the GPU's top speeds."""

    model: dict[str, int]
    prompts: int
    group_size: int
    spread: Lengths
    long_prompts: Lengths
    matrix_side: int


FULL = Scale(
    model={
        "vocab_size": 151_936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
    },
    prompts=16,
    group_size=8,
    spread=Lengths(prompt=(130, 170), completion=(100, 2000)),
    long_prompts=Lengths(prompt=(2000, 2000), completion=(200, 200)),
    matrix_side=8192,
)


class Benchmark:
    def __init__(self, folder: str, scale: Scale, micro_batches: Sequence[int], rounds: int) -> None:
        self.scale = scale
        self.micro_batches = micro_batches
        self.rounds = rounds
        self.device = Ranks.join().device
        self.ceilings = measure_ceilings(self.device, scale.matrix_side)
        save_random_model(folder, scale.model)
        self.config = describe_model(folder).config
        sizes = {"prompts_per_step": scale.prompts, "group_size": scale.group_size}
        sampling = {**sizes, "max_new_tokens": scale.spread.completion[1]}
        self.with_kl = load_recipe({"model": {"name": folder}, "sampling": sampling}, [])
        self.no_kl = load_recipe(self.with_kl, ["algorithm.kl.coef=0"])
        self.spread = Batch(random_groups(self.no_kl, scale.spread))
        self.partly_flat = Batch(self.spread.groups, flat=round(_FLAT_SHARE * scale.prompts))
        self.long_prompts = Batch(random_groups(self.no_kl, scale.long_prompts))

    def rows(self) -> Iterator[Row]:
        """Runs every measurement, and yields each result as soon as it is known."""
        name = torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU"
        versions = {package: version(package) for package in ("torch", "transformers", "trl")}
        yield {"row": "machine", "device": name, **versions, **asdict(self.ceilings)}

        sweep = self.sweep(self.no_kl, self.partly_flat)
        yield {"row": "TRL's sweep", **sweep_summary(sweep)}
        yield {"row": "no KL, flat groups", **self.update(self.no_kl, self.partly_flat, sweep)}
        yield from self.memory(sweep)
        yield {"row": "KL, mixed groups", **self.update(self.with_kl, self.spread, sweep)}

        # All rows are equally long, so a part of this batch ranks the settings as the whole would.
        sweep = self.sweep(self.with_kl, Batch(self.long_prompts.groups[:2]))
        yield {"row": "TRL's sweep on two groups with long prompts", **sweep_summary(sweep)}
        yield {"row": "long prompts", **self.update(self.with_kl, self.long_prompts, sweep)}
        yield {"row": "sampling", **self.sampling()}

    def sweep(self, recipe: Recipe, batch: Batch) -> Sweep:
        """Times TRL with each dtype of weights, from large micro-batches to small ones, until it gets slower."""
        sweep: Sweep = {}
        for weights in _WEIGHTS:
            fastest = float("inf")
            for settings in (Settings(weights, size) for size in sorted(self.micro_batches, reverse=True)):
                if timing := sweep.setdefault(settings, try_trl(on_emptied_gpu, recipe, batch, settings)):
                    if timing.seconds[0] > fastest:
                        break
                    fastest = timing.seconds[0]
        return sweep

    def update(self, recipe: Recipe, batch: Batch, sweep: Sweep) -> Row:
        """Returns both sides' update times, and how near llm-rl comes to the floor."""
        row = contest(on_emptied_gpu, recipe, batch, ranked(sweep), self.rounds)
        floor = update_floor(self.config, batch.groups[batch.flat :], recipe.algorithm.kl.coef > 0, self.ceilings)
        return row | _against_floor(floor, row["llm-rl"]["median_seconds"])

    def memory(self, sweep: Sweep) -> Iterator[Row]:
        """Yields both sides' peak memory at equal micro-batch sizes, for TRL's fastest setting with each dtype."""
        for weights in _WEIGHTS:
            for settings in [each for each in ranked(sweep) if each.weights == weights][:1]:
                tokens = settings.micro_batch * self.partly_flat.longest_rollout
                row: Row = {"row": "memory", "tokens": tokens, **sweep_summary({settings: sweep[settings]})}
                for name, recomputes in (("llm-rl", "false"), ("llm-rl with activation checkpointing", "true")):
                    memory = f"memory={{micro_batch_tokens: {tokens}, activation_checkpointing: {recomputes}}}"
                    ours = on_emptied_gpu(partial(time_ours, load_recipe(self.no_kl, [memory]), self.partly_flat, 1))
                    row[name] = {"seconds": round(ours.seconds[0], 3), "peak_gib": round(ours.peak_gib, 2)}
                yield row

    def sampling(self) -> Row:
        """Returns both sides' sampling times. `generate` is so slow that it runs once, between two runs of ours."""
        first, theirs, second = (
            on_emptied_gpu(partial(side, self.no_kl, self.spread))
            for side in (time_embedded, time_generate, time_embedded)
        )
        seconds = statistics.median([first["seconds"], second["seconds"]])
        dtype = compute_dtype(self.no_kl.model, self.device)
        row = {"llm-rl": [first, second], "generate": theirs, "speed_up": round(theirs["seconds"] / seconds, 2)}
        return row | _against_floor(sampling_floor(self.config, self.spread.groups, dtype, self.ceilings), seconds)


def _against_floor(floor: float, seconds: float) -> Row:
    return {"floor_seconds": round(floor, 3), "share_of_ceiling": round(floor / seconds, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 4, 8, 16], help="TRL's sizes to sweep")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU; on a CPU, run benchmarks.update")
    with tempfile.TemporaryDirectory() as folder:
        for row in Benchmark(folder, FULL, arguments.micro_batches, arguments.rounds).rows():
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
