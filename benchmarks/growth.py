"""How a step's time and memory grow at ten times the prompts, the group size and the completion length.

    python -m benchmarks.growth GSM8K_TRAIN.jsonl

It also gives the share of a step that is spent outside the model: on prompts, sync, grading, packing and logs.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from functools import partial
from typing import Any

import llm_rl
import reward_models
from benchmarks.floors import Ceilings, update_floor
from benchmarks.footprint import mixed
from benchmarks.isolation import in_fresh_process
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.learner.micro_batches import Batcher
from llm_rl.learner.update import Learner
from llm_rl.planning.run_plan import plan_run
from llm_rl.records import Group, Row
from llm_rl.sampling.embedded.sampler import EmbeddedSampler

SMALL = {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 32}


def measure(recipe: Recipe) -> Row:
    """The second of two steps. No completion stops early, so that each has the length asked for."""
    spent: dict[str, float] = defaultdict(float)
    groups: list[Group] = []

    def time_calls(owner: type, name: str) -> None:
        original = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            if name == "sample":
                spent.clear()
            started = time.perf_counter()
            result = original(*arguments)
            spent[name] += time.perf_counter() - started
            if name == "sample":
                groups[:] = result
            return result

        setattr(owner, name, timed)

    for owner, name in ((EmbeddedSampler, "sample"), (Learner, "update"), (Batcher, "minibatches")):
        time_calls(owner, name)
    EmbeddedSampler._stopped = lambda *_: False  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as folder:
        run = [f"run={{dir: {folder}, steps: 2}}"]
        row = llm_rl.train(recipe, run, rewards=[reward_models.math_reward, mixed]).metrics[-1]
    in_the_model = spent["sample"] + spent["update"] - spent["minibatches"]
    return {
        "teraoperations": update_floor(plan_run(recipe).model.config, groups, True, Ceilings(1e12, 1)),
        **{key: row[key] for key in ("step_seconds", "peak_memory_gib")},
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
