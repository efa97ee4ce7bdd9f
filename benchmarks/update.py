"""Times the reference pass plus update of llm-rl and of TRL, on identical rollouts.

    .venv-vllm/bin/python -m benchmarks.update GSM8K_TRAIN.jsonl

Every measurement runs in a fresh process, one at a time. TRL's settings are swept first, on part of the batch; then
its fastest configuration and llm-rl's defaults take turns on all of it.
"""

import argparse
import json
from functools import partial
from itertools import islice

from benchmarks.contest import Settings, contest, ranked, sweep_summary, try_trl
from benchmarks.isolation import in_fresh_process
from benchmarks.sides import Batch
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.planning.run_plan import plan_run
from llm_rl.policy.model import load_policy
from llm_rl.records import Group
from llm_rl.sampling.backends import start_sampler
from llm_rl.sampling.protocol import Request, derive_seed

SWEEP_GROUPS = 2


def sample_groups(recipe: Recipe) -> list[Group]:
    """Returns one step's groups for the recipe's first prompts, drawn by the embedded sampler."""
    plan = plan_run(recipe)
    ranks = Ranks.join()
    config = recipe.sampling
    sampler = start_sampler("embedded", load_policy(plan.model, recipe, ranks), recipe, ranks, plan.longest_rollout)
    prompts = enumerate(plan.renderer.tokenised(list(islice(plan.train[0], config.prompts_per_step))))
    return sampler.sample(
        [Request(p, config.group_size, config.max_new_tokens, 1.0, derive_seed(i)) for i, p in prompts]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a JSON Lines file of GSM8K problems")
    parser.add_argument("overrides", nargs="*", help="changes to the workload, as key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL's sizes to sweep")
    parser.add_argument("--weights", nargs="+", default=["float32", "bfloat16"], help="TRL's weight dtypes to sweep")
    arguments = parser.parse_args()
    workload = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": arguments.data},
        "sampling": {"prompts_per_step": 8, "group_size": 8, "max_new_tokens": 128},
        "algorithm": {"loss": {"type": "clip"}, "kl": {"coef": 0.02}},
    }
    recipe = load_recipe(workload, arguments.overrides)
    groups = in_fresh_process(partial(sample_groups, recipe))

    candidates = [Settings(weights, size) for weights in arguments.weights for size in arguments.micro_batches]
    sweep = {each: try_trl(in_fresh_process, recipe, Batch(groups[:SWEEP_GROUPS]), each) for each in candidates}
    results = contest(in_fresh_process, recipe, Batch(groups), ranked(sweep), arguments.rounds)
    print(json.dumps({"trl_sweep": sweep_summary(sweep), **results}, indent=2))


if __name__ == "__main__":
    main()
