"""The learning rate of each step."""

import math

from llm_rl.config.schema import Recipe


def learning_rate(recipe: Recipe, step: int, total_steps: int) -> float:
    """Returns the rate for `step`, which counts from 1. No step gets a rate of zero, which would waste its samples."""
    config = recipe.optimizer
    if step <= config.warmup_steps:
        return recipe.peak_lr * step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / (total_steps - config.warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return recipe.peak_lr * shapes[config.schedule]
