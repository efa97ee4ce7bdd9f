"""A Triton attention kernel for one new token in each row. Import it only if `has_triton` is true.

Lengths are read from device memory, so a CUDA graph can replay it as the rows grow.
"""

import triton
import triton.language as tl
from torch import Tensor

from llm_rl.policy.ops.attention import Layer
from llm_rl.policy.ops.kernels import capped

_BLOCK_BYTES = 16_384


@triton.jit
def _attend(
    queries: tl.tensor, new_keys: tl.tensor, new_values: tl.tensor, keys: tl.tensor, values: tl.tensor,
    places: tl.tensor, outputs: tl.tensor, scale: tl.tensor, window: tl.constexpr, softcap: tl.constexpr,
    group: tl.constexpr, heads: tl.constexpr, size: tl.constexpr, padded_group: tl.constexpr, padded_size: tl.constexpr,
    block: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    position, prompt_length = tl.load(places + 4 * row), tl.load(places + 4 * row + 1)
    prompt_slot, own_slot = tl.load(places + 4 * row + 2), tl.load(places + 4 * row + 3) - prompt_length
    member, column = tl.arange(0, padded_group)[:, None], tl.arange(0, padded_size)[None, :]
    in_head = column < size

    new = (row * heads + head) * size + column
    stored = ((own_slot + position) * heads + head) * size + column
    tl.store(keys + stored, tl.load(new_keys + new, in_head), in_head)
    tl.store(values + stored, tl.load(new_values + new, in_head), in_head)
    tl.debug_barrier()  # other threads of this program read them back

    # Query heads that share a key head act as several queries of it, so the cache is read once.
    at, is_query = ((row * heads + head) * group + member) * size + column, (member < group) & in_head
    query = tl.load(queries + at, is_query, 0.0)
    peak = tl.full((padded_group,), -float("inf"), tl.float32)
    total, output = tl.zeros((padded_group,), tl.float32), tl.zeros((padded_group, padded_size), tl.float32)
    first = 0 if window is None else tl.maximum(position + 1 - window, 0)
    for start in range(first, position + 1, block):
        seen = start + tl.arange(0, block)
        slots = seen + tl.where(seen < prompt_length, prompt_slot, own_slot)
        cached, filled = (slots[:, None] * heads + head) * size + column, (seen <= position)[:, None] & in_head
        scores = tl.dot(query, tl.trans(tl.load(keys + cached, filled, 0.0)), input_precision="ieee")
        scores = tl.where((seen <= position)[None, :], capped(scores * scale, softcap), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value = tl.load(values + cached, filled, 0.0)
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")
        peak, total = higher, total * decay + tl.sum(weights, 1)
    tl.store(outputs + at, output / total[:, None], is_query)


def attend_to_cache(query: Tensor, key: Tensor, value: Tensor, cache: Tensor, places: Tensor, layer: Layer) -> Tensor:
    """Appends `key` and `value` to `cache`, and returns the attention output: [rows, 1, query heads, head size].

    `cache` is [keys and values, slots, heads, head size]. Each row of `places` has four numbers: the new token's
    position, the prompt's length, the prompt's first slot, and the first slot of the row's own tokens.
    """
    rows, heads, _, size = key.shape
    group = query.shape[1] // heads
    output = query.new_empty(rows, 1, query.shape[1], size)
    padded_group, padded_size = (max(16, triton.next_power_of_2(count)) for count in (group, size))
    block = min(128, max(16, _BLOCK_BYTES // (padded_size * cache.itemsize)))
    _attend[rows, heads](
        query.contiguous(), key.contiguous(), value.contiguous(), cache[0], cache[1], places, output, layer.scale,
        layer.window or None, layer.softcap, group, heads, size, padded_group, padded_size, block,
    )  # fmt: skip
    return output
