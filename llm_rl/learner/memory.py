"""Defaults for the settings that trade memory against time. None of them changes a gradient."""

from llm_rl.config import MemoryConfig
from llm_rl.policy.model import Policy
from llm_rl.policy.scorers import FastScorer
from llm_rl.ranks import Ranks

_FAST_BUDGET = {"cpu": 2048, "cuda": 16384}
_PLAIN_BUDGET = {"cpu": 1024, "cuda": 4096}
_ACTIVATION_SHARE = 0.3


def token_budget(config: MemoryConfig, policy: Policy, ranks: Ranks) -> int:
    defaults = _FAST_BUDGET if isinstance(policy.scorer, FastScorer) else _PLAIN_BUDGET
    return config.micro_batch_tokens or defaults[ranks.device.type]


def should_recompute(config: MemoryConfig, policy: Policy, ranks: Ranks, longest_rollout: int) -> bool:
    """Activation checkpointing costs a forward pass, so by default it is on only where activations would not fit."""
    if config.activation_checkpointing is not None:
        return config.activation_checkpointing
    text = policy.model.config.get_text_config()
    inner = getattr(text, "intermediate_size", None)
    per_layer = 16 * text.hidden_size + 4 * (inner if isinstance(inner, int) else 4 * text.hidden_size)
    tokens = max(token_budget(config, policy, ranks), longest_rollout)
    needed = tokens * text.num_hidden_layers * per_layer * policy.model.dtype.itemsize
    return needed > _ACTIVATION_SHARE * ranks.memory_bytes
