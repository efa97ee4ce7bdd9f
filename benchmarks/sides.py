"""The two sides of an update benchmark: llm-rl and TRL, each taking steps on one replayed batch."""

import os
import resource
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_rl.algorithms.advantages import group_advantages
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.data.chat_text import with_system_prompt
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.update import Learner
from llm_rl.planning.memory_estimate import MemoryEstimate
from llm_rl.planning.memory_settings import fitted
from llm_rl.planning.run_plan import RunPlan
from llm_rl.policy.description import compute_dtype, describe_model
from llm_rl.policy.model import load_policy
from llm_rl.records import Group, rollouts_of
from llm_rl.sampling.vllm import settings as vllm_settings
from llm_rl.sampling.vllm.environment import prepare_environment

_GRADIENT_STRIDE = 101


@dataclass(frozen=True)
class Batch:
    """The groups that both sides train on, with made-up rewards."""

    groups: list[Group]
    flat: int = 0
    """The first `flat` groups get equal rewards. In the others, rewards alternate between 0 and 1."""

    @property
    def rewards(self) -> list[list[float]]:
        return [
            [float(slot >= self.flat and index % 2) for index in range(len(group.episodes))]
            for slot, group in enumerate(self.groups)
        ]

    @property
    def longest_rollout(self) -> int:
        return max(len(g.prompt.token_ids) + len(c.token_ids) for g in self.groups for c in g.episodes)


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    """The time of each step but the first, which is a warm-up."""
    peak_gib: float
    """The peak memory of tensors on a GPU, or of the whole process on a CPU."""
    first_grad_norm: float
    first_gradient: np.ndarray
    """Evenly spaced entries of every parameter's gradient, after clipping."""


def clock() -> float:
    """Returns the time in seconds, after waiting for any queued GPU work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib() -> float:
    """Returns the peak memory of tensors on a GPU, or of the whole process on a CPU."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def time_ours(recipe: Recipe, batch: Batch, steps: int) -> Timing:
    """Times `steps` updates of llm-rl on `batch`, after one warm-up."""
    ranks = Ranks.join()
    model = describe_model(recipe.model.name)
    recipe = fitted(MemoryEstimate.of(recipe, model, "embedded", ranks, batch.longest_rollout)).recipe
    policy = load_policy(model, recipe, ranks)
    if recipe.memory.activation_checkpointing:
        policy.recompute_activations()
    learner = Learner(policy, recipe, ranks)
    marks = []
    norms = []
    for step in range(steps + 1):
        advantages = group_advantages(batch.rewards, recipe.algorithm.advantage)
        norms.append(learner.update(rollouts_of(batch.groups, advantages), recipe.peak_lr).grad_norm)
        if step == 0:
            gradient = _thinned(learner.state("exp_avg")) / (1 - recipe.optimizer.beta1)
        marks.append(clock())
    return Timing(_intervals(marks), peak_gib(), norms[0], gradient)


def time_trl(recipe: Recipe, batch: Batch, steps: int, micro_batch: int, weights: str) -> Timing:
    """Times `steps` updates of TRL on `batch`, after one warm-up. `weights` names the dtype of its weights."""
    import datasets
    import transformers

    marks = []
    gradients: list[np.ndarray] = []
    pairs = [(group.prompt, completion) for group in batch.groups for completion in group.episodes]
    replayed = {
        "prompt_ids": [prompt.token_ids for prompt, _ in pairs],
        "completion_ids": [completion.token_ids for _, completion in pairs],
        "logprobs": [completion.logprobs for _, completion in pairs],
    }

    def replayed_reward(**_: Any) -> list[float]:
        return [reward for rewards in batch.rewards for reward in rewards]

    class Observer(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
            if not gradients:
                gradients.append(_thinned((name, parameter.grad) for name, parameter in model.named_parameters()))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(clock())

    trainer = train_with_trl(
        load_recipe(recipe, [f"sampling.prompts_per_step={len(batch.groups)}"]),
        micro_batch,
        weights,
        {"max_steps": steps + 1},
        reward_funcs=replayed_reward,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["replayed"] * len(batch.groups)}),
        rollout_func=lambda prompts, trainer: replayed,
        callbacks=[Observer()],
    )
    return Timing(_intervals(marks), peak_gib(), trainer.state.log_history[0]["grad_norm"], gradients[0])


def train_trl_on_prompts(plan: RunPlan, steps: int, micro_batch: int, weights: str, reward: Any, callback: Any) -> None:
    """Trains TRL on the prompts that llm-rl would take. TRL samples for itself, with the recipe's back end."""
    import datasets

    recipe = plan.recipe
    prompts = [taken.prompt for taken in plan.prompt_source().take(steps * recipe.sampling.prompts_per_step)]
    rows = [{"prompt": with_system_prompt(p.content, recipe.data.system_prompt), "answer": p.answer} for p in prompts]
    options: dict[str, Any] = {"max_steps": steps, "shuffle_dataset": False, "seed": recipe.run.seed}
    if recipe.sampling.backend == "vllm":
        options |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": plan.longest_rollout}
        _give_trl_our_engine_settings(
            vllm_settings.cpu_arguments(recipe, plan.model, Ranks.join(), plan.longest_rollout)
        )
    parts = {"reward_funcs": reward, "train_dataset": datasets.Dataset.from_list(rows), "callbacks": [callback]}
    train_with_trl(recipe, micro_batch, weights, options, **parts)


def _give_trl_our_engine_settings(settings: dict[str, Any]) -> None:
    """Patches vLLM's settings into TRL, which has no option for them.

    Without them, vLLM on a CPU is slower and takes more memory.
    """
    prepare_environment()
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    from trl.generation import vllm_generation

    engine = vllm_generation.LLM
    vllm_generation.LLM = lambda **given: engine(**given | settings)


def train_with_trl(recipe: Recipe, micro_batch: int, weights: str, options: dict[str, Any], **parts: Any) -> Any:
    """Trains on the recipe's objective and returns the trainer.

    `options` go to `GRPOConfig`, and `parts` to `GRPOTrainer`.
    """
    import peft
    import trl

    device = Ranks.join().device
    lora = recipe.model.lora
    sampling = recipe.sampling
    if lora:
        parts["peft_config"] = peft.LoraConfig(r=lora.rank, lora_alpha=2 * lora.rank, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            output_dir=folder,
            use_cpu=device.type == "cpu",
            bf16=compute_dtype(recipe.model, device) == torch.bfloat16,
            model_init_kwargs={"dtype": weights},
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=sampling.prompts_per_step * sampling.group_size // micro_batch,
            num_generations=sampling.group_size,
            max_completion_length=sampling.max_new_tokens,
            beta=recipe.algorithm.kl.coef,
            loss_type="dapo",
            learning_rate=recipe.peak_lr,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = trl.GRPOTrainer(model=recipe.model.name, args=arguments, **parts)
        trainer.train()
    return trainer


def _thinned(tensors: Iterable[tuple[str, Tensor]]) -> np.ndarray:
    parts = {name: tensor.flatten()[::_GRADIENT_STRIDE] for name, tensor in tensors}
    return torch.cat([parts[name] for name in sorted(parts)]).float().cpu().numpy()


def _intervals(marks: list[float]) -> list[float]:
    return [stop - start for start, stop in pairwise(marks)]
