"""Loads a user's surrogate, and tries it out so that a broken one is refused before any weights load."""

import torch
from torch import Tensor

from llm_rl.algorithms.surrogates import Surrogate
from llm_rl.config.schema import LossConfig, PythonLoss
from llm_rl.errors import InputError, briefly
from reward_models.functions import RewardError, load_function


def own_surrogate(config: LossConfig) -> Surrogate | None:
    """Returns the user's function, or None for a built-in loss. Raises `InputError` if it fails on a small example."""
    if not isinstance(config, PythonLoss):
        return None
    try:
        function = load_function(config.function, "surrogate")
    except RewardError as error:
        raise InputError(f"algorithm.loss.function: {error}") from None
    log_ratio = torch.tensor([-0.1, 0.0, 0.1], requires_grad=True)
    contract = f"{config.function} must take (log_ratio, advantages) and give a differentiable value for each token"
    try:
        result = function(log_ratio * 1, torch.ones(3))
    except Exception as error:
        raise InputError(f"{contract}. It raised {type(error).__name__}: {briefly(error)}") from None
    if not isinstance(result, Tensor) or result.shape != log_ratio.shape or not result.requires_grad:
        raise InputError(f"{contract}. For three tokens it gave {repr(result)[:100]}.")
    return function
