"""Floors: the least time that sampling or an update could take on this machine.

A floor is the phase's operations divided by the speed of a matrix product, or its bytes divided by the bandwidth.
"""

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
    """The machine's top speeds, for matrix products and for memory."""

    operations_a_second: float
    bytes_a_second: float


def measure_ceilings(device: torch.device, side: int) -> Ceilings:
    """Measures the top speeds with bf16 matrices of `side` rows and columns.

    It uses short bursts. A GPU runs those faster than it can sustain, so the floors are the stricter standard.
    """
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    source, target = torch.randn(2, 8 * side * side, dtype=torch.bfloat16, device=device)
    product = _seconds(lambda: left @ right)
    copy = _seconds(lambda: target.copy_(source))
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
    """Returns the number of matrix weights in all decoder layers, and in the output layer."""
    key_width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    layer = config.hidden_size * (2 * config.hidden_size + 2 * key_width + 3 * config.intermediate_size)
    return config.num_hidden_layers * layer, config.hidden_size * config.vocab_size


def _keys_seen(start: int, count: int) -> int:
    """Returns the total number of keys that `count` tokens attend to, if they follow `start` others."""
    return count * start + count * (count + 1) // 2


def update_floor(config: Any, groups: Sequence[Group], with_reference: bool, ceilings: Ceilings) -> float:
    """Returns the least seconds for an update on `groups`. A backward pass counts as two forward passes."""
    return _forward_operations(config, groups) * (3 + with_reference) / ceilings.operations_a_second


def _forward_operations(config: Any, groups: Sequence[Group]) -> int:
    """Returns the operations of one forward pass, counting each prompt once and their common prefix once."""
    layers, output_layer = _matrix_weights(config)
    prefix = len(common_prefix(group.prompt.token_ids for group in groups))
    tokens = prefix
    scored = 0
    pairs = _keys_seen(0, prefix)
    for group in groups:
        prompt = len(group.prompt.token_ids)
        lengths = [len(episode.token_ids) for episode in group.episodes]
        tokens += prompt - prefix + sum(lengths) - len(lengths)
        scored += sum(lengths)
        pairs += _keys_seen(prefix, prompt - prefix) + sum(_keys_seen(prompt, length - 1) for length in lengths)
    return 2 * (layers * tokens + output_layer * scored) + 4 * config.hidden_size * config.num_hidden_layers * pairs


def sampling_floor(config: Any, groups: Sequence[Group], dtype: torch.dtype, ceilings: Ceilings) -> float:
    """Returns the least seconds for sampling `groups`: the longer of reading the bytes and doing the operations.

    Each decoding step reads the weights, each unfinished row's keys and values, and each prompt's once. On a CPU, the
    operations take longer than that.
    """
    steps = cached = 0
    for group in groups:
        own = [len(completion.token_ids) - 1 for completion in group.episodes]
        steps = max(steps, max(own) + 1)
        cached += max(own) * len(group.prompt.token_ids) + sum(_keys_seen(0, count) for count in own)
    read = steps * sum(_matrix_weights(config)) * dtype.itemsize + cached * cache_bytes_per_token(config, dtype)
    return max(read / ceilings.bytes_a_second, _forward_operations(config, groups) / ceilings.operations_a_second)
