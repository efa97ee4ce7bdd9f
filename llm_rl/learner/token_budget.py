"""How many token positions a micro-batch may hold."""

from llm_rl.config.schema import MemoryConfig
from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.model import Policy
from llm_rl.policy.scorers import FastScorer

_FAST_BUDGET = {"cpu": 2048, "cuda": 16384}
_PLAIN_BUDGET = {"cpu": 1024, "cuda": 4096}


def fastest_budget(device: str, is_fast: bool) -> int:
    """Returns the default budget for a device type and path. A larger one takes more memory and saves no time."""
    return (_FAST_BUDGET if is_fast else _PLAIN_BUDGET)[device]


def token_budget(config: MemoryConfig, policy: Policy, ranks: Ranks) -> int:
    """Returns `memory.micro_batch_tokens` if it is set, and otherwise the default for this policy and device."""
    return config.micro_batch_tokens or fastest_budget(ranks.device.type, isinstance(policy.scorer, FastScorer))
