"""Measures how a step's time and memory grow at ten times the prompts, the group size and the completion length.

    python -m benchmarks.growth GSM8K_TRAIN.jsonl

It also gives the share of a step that is spent outside the model: on prompts, sync, grading, packing and logs.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import llm_rl
import reward_models
from benchmarks.floors import Ceilings, update_floor
from benchmarks.isolation import in_fresh_process
from benchmarks.memory import mixed_rewards
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.learner.micro_batches import Batcher
from llm_rl.learner.update import Learner
from llm_rl.planning.run_plan import plan_run
from llm_rl.records import Group, Row, StopReason
from llm_rl.rollouts.batch_source import Batch
from llm_rl.rollouts.collector import Collector
from llm_rl.sampling.embedded.sampler import EmbeddedSampler
from llm_rl.sampling.protocol import Request
from llm_rl.sampling.stopping import StopRule

SMALL = {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 32}


def measure(recipe: Recipe) -> Row:
    """Returns the work, time and memory of the second of two steps. Every completion runs to the length limit."""
    spent: dict[str, float] = defaultdict(float)
    groups: list[Group] = []

    def timing(owner: type, name: str) -> AbstractContextManager[Any]:
        original = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = original(*arguments)
            spent[name] += time.perf_counter() - started
            return result

        return patch.object(owner, name, timed)

    def recorded_batch(collector: Collector) -> Batch:
        spent.clear()
        batch = next_batch(collector)
        groups[:] = [scored.group for scored in batch.groups]
        return batch

    def only_at_the_limit(_: StopRule, token_ids: list[int], request: Request) -> StopReason | None:
        return "length" if len(token_ids) >= request.max_new_tokens else None

    next_batch = Collector.next_batch
    with (
        timing(EmbeddedSampler, "take_finished"),
        timing(Learner, "update"),
        timing(Batcher, "minibatches"),
        patch.object(Collector, "next_batch", recorded_batch),
        patch.object(StopRule, "reason", only_at_the_limit),
        tempfile.TemporaryDirectory() as folder,
    ):
        run = [f"run={{dir: {folder}, steps: 2}}"]
        row = llm_rl.train(recipe, run, rewards=[reward_models.math_reward, mixed_rewards]).metrics[-1]
    in_the_model = spent["take_finished"] + spent["update"] - spent["minibatches"]
    return {
        "teraoperations": update_floor(plan_run(recipe).model.config, groups, True, Ceilings(1e12, 1)),
        **{key: row[key] for key in ("completion_tokens", "step_seconds", "peak_memory_gib")},
        "outside_the_model": 1 - in_the_model / row["step_seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a JSON Lines file of GSM8K problems")
    data = parser.parse_args().data
    for grown in (None, *SMALL):
        sampling = {key: value * (10 if key == grown else 1) for key, value in SMALL.items()}
        settings = {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "data": {"train": data}}
        recipe = load_recipe(settings | {"sampling": sampling | {"backend": "embedded"}})
        row = in_fresh_process(partial(measure, recipe))
        print(json.dumps(sampling | {key: round(value, 3) for key, value in row.items()}), flush=True)


if __name__ == "__main__":
    main()
