"""The least time that a phase could take: its operations over the matrix speed, or its bytes over the bandwidth."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.sides import clock
from llm_rl.policy.description import cache_bytes_per_token
from llm_rl.policy.shared_prefix import common_prefix
from llm_rl.records import Group


@dataclass(frozen=True)
class Ceilings:
    operations_a_second: float
    bytes_a_second: float


def measure_ceilings(device: torch.device, side: int) -> Ceilings:
    """In short bursts, which a GPU runs faster than it can keep up: the harder standard to be held to."""
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    source, target = torch.randn(2, 8 * side * side, dtype=torch.bfloat16, device=device)
    product, copy = _seconds(lambda: left @ right), _seconds(lambda: target.copy_(source))
    return Ceilings(2 * side**3 / product, 2 * source.nbytes / copy)


def _seconds(work: Callable[[], Any], burst: int = 5) -> float:
    samples = []
    for _ in range(5):
        start = clock()
        for _ in range(burst):
            work()
        samples.append((clock() - start) / burst)
    return statistics.median(samples)


def _matrix_weights(config: Any) -> tuple[int, int]:
    """Of the layers, and of the output layer."""
    key_width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    layer = config.hidden_size * (2 * config.hidden_size + 2 * key_width + 3 * config.intermediate_size)
    return config.num_hidden_layers * layer, config.hidden_size * config.vocab_size


def _keys_seen(start: int, count: int) -> int:
    """By `count` tokens that follow `start` others."""
    return count * start + count * (count + 1) // 2


def update_floor(config: Any, groups: Sequence[Group], with_reference: bool, ceilings: Ceilings) -> float:
    """A backward pass is two forward passes."""
    return _forward_operations(config, groups) * (3 + with_reference) / ceilings.operations_a_second


def _forward_operations(config: Any, groups: Sequence[Group]) -> int:
    """Counts each prompt once, what all prompts begin with once, and nothing that is computed a second time."""
    layers, output_layer = _matrix_weights(config)
    stem = len(common_prefix(group.prompt.token_ids for group in groups))
    tokens, scored, pairs = stem, 0, _keys_seen(0, stem)
    for group in groups:
        prompt, lengths = len(group.prompt.token_ids), [len(c.token_ids) for c in group.episodes]
        tokens += prompt - stem + sum(lengths) - len(lengths)
        scored += sum(lengths)
        pairs += _keys_seen(stem, prompt - stem) + sum(_keys_seen(prompt, length - 1) for length in lengths)
    return 2 * (layers * tokens + output_layer * scored) + 4 * config.hidden_size * config.num_hidden_layers * pairs


def sampling_floor(config: Any, groups: Sequence[Group], dtype: torch.dtype, ceilings: Ceilings) -> float:
    """Every step reads the weights, the keys and values of each unfinished row, and those of its prompt once.

    On a CPU, the operations take longer than that.
    """
    steps = cached = 0
    for group in groups:
        own = [len(completion.token_ids) - 1 for completion in group.episodes]
        steps = max(steps, max(own) + 1)
        cached += max(own) * len(group.prompt.token_ids) + sum(_keys_seen(0, count) for count in own)
    read = steps * sum(_matrix_weights(config)) * dtype.itemsize + cached * cache_bytes_per_token(config, dtype)
    return max(read / ceilings.bytes_a_second, _forward_operations(config, groups) / ceilings.operations_a_second)
