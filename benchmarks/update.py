"""Times the reference pass plus update of llm-rl and of TRL, on identical rollouts.

    .venv-vllm/bin/python -m benchmarks.update GSM8K_TRAIN.jsonl

Every measurement runs in a fresh process, one at a time. TRL's settings are swept first, on part of the batch; then
its fastest configuration and llm-rl's defaults take turns on all of it.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

from benchmarks.isolation import in_fresh_process
from llm_rl.algorithms.advantages import group_advantages
from llm_rl.config import Recipe
from llm_rl.job import prepare_job
from llm_rl.learner.update import Learner
from llm_rl.policy.description import compute_dtype, describe_model
from llm_rl.policy.model import load_policy
from llm_rl.ranks import Ranks
from llm_rl.recipe import load_recipe
from llm_rl.records import Group, rollouts_of
from llm_rl.sampling.backends import start_sampler
from llm_rl.sampling.protocol import Request, derive_seed

SWEEP_GROUPS = 2


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    """Of each step after the first, which warms up."""
    first_grad_norm: float
    peak_gib: float


def sample_groups(recipe: Recipe) -> list[Group]:
    job, ranks, config = prepare_job(recipe), Ranks.join(), recipe.sampling
    sampler = start_sampler("embedded", load_policy(job.model, recipe, ranks), recipe, ranks, job.longest_rollout)
    prompts = enumerate(job.renderer.tokenised(list(islice(job.train[0], config.prompts_per_step))))
    return sampler.sample(
        [Request(p, config.group_size, config.max_new_tokens, 1.0, derive_seed(i)) for i, p in prompts]
    )


def mixed_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Every group is mixed, so neither side can skip anything."""
    return [float(index % 2) for index in range(len(completion_ids))]


def time_ours(recipe: Recipe, groups: list[Group], steps: int) -> Timing:
    ranks = Ranks.join()
    learner = Learner(load_policy(describe_model(recipe.model.name), recipe, ranks), recipe, ranks)
    marks, norms = [], []
    for _ in range(steps + 1):
        rewards = [mixed_reward([c.token_ids for c in group.completions]) for group in groups]
        advantages = group_advantages(rewards, recipe.algorithm.advantage)
        norms.append(learner.update(rollouts_of(groups, advantages), recipe.peak_lr).grad_norm)
        marks.append(time.perf_counter())
    return _timing(marks, norms[0])


def time_trl(recipe: Recipe, groups: list[Group], steps: int, micro_batch: int, weights: str) -> Timing:
    import datasets
    import torch
    import transformers
    import trl

    device, config, marks = Ranks.join().device, recipe.sampling, []
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    replayed = {
        "prompt_ids": [prompt.token_ids for prompt, _ in pairs],
        "completion_ids": [completion.token_ids for _, completion in pairs],
        "logprobs": [completion.logprobs for _, completion in pairs],
    }

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if device.type == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            output_dir=folder,
            use_cpu=device.type == "cpu",
            bf16=compute_dtype(recipe.model, device) == torch.bfloat16,
            model_init_kwargs={"dtype": weights},
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(pairs) // micro_batch,
            num_generations=config.group_size,
            max_completion_length=config.max_new_tokens,
            beta=recipe.algorithm.kl.coef,
            loss_type="dapo",
            learning_rate=recipe.peak_lr,
            max_steps=steps + 1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            model=recipe.model.name,
            args=arguments,
            reward_funcs=mixed_reward,
            train_dataset=datasets.Dataset.from_dict({"prompt": ["replayed"] * len(groups)}),
            rollout_func=lambda prompts, trainer: replayed,
            callbacks=[Clock()],
        )
        trainer.train()
    return _timing(marks, trainer.state.log_history[0]["grad_norm"])


def _timing(marks: list[float], first_grad_norm: float) -> Timing:
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return Timing([stop - start for start, stop in pairwise(marks)], first_grad_norm, peak_gib)


def _summary(timings: list[Timing]) -> dict[str, Any]:
    seconds = [round(value, 2) for timing in timings for value in timing.seconds]
    return {
        "median_seconds": statistics.median(seconds),
        "seconds": seconds,
        "peak_host_gib": round(max(timing.peak_gib for timing in timings), 2),
        "first_grad_norm": timings[0].first_grad_norm,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a JSON Lines file of GSM8K problems")
    parser.add_argument("overrides", nargs="*", help="changes to the workload, as key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 4, 8, 16], help="TRL's sizes to sweep")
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

    candidates = {
        f"{weights} weights, micro-batches of {size}": partial(
            time_trl, recipe, steps=1, micro_batch=size, weights=weights
        )
        for weights in arguments.weights
        for size in arguments.micro_batches
    }
    sweep = {name: in_fresh_process(partial(trl, groups[:SWEEP_GROUPS])).seconds[0] for name, trl in candidates.items()}
    best = min(sweep, key=sweep.__getitem__)
    sides = {"llm-rl": partial(time_ours, recipe, groups, 1), "trl": partial(candidates[best], groups)}
    rounds = [{name: in_fresh_process(side) for name, side in sides.items()} for _ in range(arguments.rounds)]
    results = {name: _summary([timings[name] for timings in rounds]) for name in sides}
    report = {
        "prompt_tokens": sum(len(group.prompt.token_ids) for group in groups),
        "completion_tokens": sum(len(c.token_ids) for group in groups for c in group.completions),
        "trl_sweep_seconds": {name: round(seconds, 2) for name, seconds in sweep.items()},
        "trl_best": best,
        **results,
        "speed_up": round(results["trl"]["median_seconds"] / results["llm-rl"]["median_seconds"], 2),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
