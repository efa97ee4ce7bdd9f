"""Attention over a packed sequence, in which each completion sees its prompt and itself.

transformers calls `_dispatch` in every layer, and passes on the `attend` keyword of the model's `forward`.
Tensors are [batch, heads, tokens, head size] on the way in and [batch, tokens, heads, head size] on the way out.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from llm_rl.policy.devices import has_flash_attention, to_device
from llm_rl.policy.ops.short_attention import MAX_KEYS, short_attention
from llm_rl.policy.packing import Span

IMPLEMENTATION = "llm_rl"

_MAX_PADDING = 1.25
_SOFTCAP_QUERY_ROWS = 256
# torch 2.11 has no such argument, and always accepts grouped key and value heads.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass(frozen=True, slots=True)
class Layer:
    """The attention settings of one decoder layer. `window` is the length of a sliding window."""

    index: int
    scale: float
    window: int | None
    softcap: float | None


class Attend(Protocol):
    """Computes one layer's attention. The trainer and the embedded sampler each pass their own."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor: ...


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    index: Any = module.layer_idx
    layer = Layer(index, options["scaling"], options.get("sliding_window"), options.get("softcap"))
    return attend(query, key, value, layer), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
    """Returns attention's output in the shape of `query`. `bias` is added to the scores; None means a causal mask."""
    if layer.softcap is None:
        if query.is_cuda and key.shape[1] != query.shape[1]:
            # CUDA's memory-efficient kernel, the one for masks and fp32, does not take grouped heads.
            key, value = _repeat_heads(query, key), _repeat_heads(query, value)
        return F.scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=not query.is_cuda
        )
    assert bias is not None
    key, value = _repeat_heads(query, key), _repeat_heads(query, value)
    # No fused kernel caps the scores. Computing them in slices, and again in the backward pass, keeps memory linear in
    # the length.
    slices = [slice(start, start + _SOFTCAP_QUERY_ROWS) for start in range(0, query.shape[2], _SOFTCAP_QUERY_ROWS)]
    bias = bias.expand(*bias.shape[:-2], query.shape[2], -1)
    parts = [
        checkpoint(_capped, query[:, :, rows], key, value, bias[..., rows, :], layer, use_reentrant=False)
        for rows in slices
    ]
    return torch.cat(parts, dim=2)


def _capped(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, layer: Layer) -> Tensor:
    assert layer.softcap is not None
    scores = torch.tanh((query @ key.mT).float() * (layer.scale / layer.softcap)) * layer.softcap
    return (scores + bias).softmax(-1).to(value.dtype) @ value


def _repeat_heads(query: Tensor, states: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)


class PackedAttention:
    """An `Attend` for one packed sequence. Its index tensors are built once, and serve every layer and pass.

    Rows before the first span belong to a shared prefix. They have keys and values, but no queries.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = spans
        self._device = device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        suits_flash = query.dtype == torch.bfloat16 and layer.softcap is None and query.shape[-1] in range(8, 257, 8)
        flash = suits_flash and has_flash_attention(query.device)
        return (self._varlen if flash else self._blocks)(query, key, value, layer)[None]

    @cached_property
    def _varlen(self) -> "_Varlen":
        return _Varlen(self._spans, self._device)

    @cached_property
    def _blocks(self) -> "_Blocks":
        return _Blocks(self._spans, self._device)


class _Varlen:
    """Attends over all spans in one flash-attention call, whose causal mask aligns the last query with the last key."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.key_rows = to_device([row for span in spans for row in (*span.prefix, *span.rows)], device)
        lengths = [len(span.rows) for span in spans], [len(span.prefix) + len(span.rows) for span in spans]
        self.offsets = [to_device([0, *accumulate(side)], device).int() for side in lengths]
        self.longest = [max(side) for side in lengths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        key, value = key.index_select(0, self.key_rows), value.index_select(0, self.key_rows)
        query_offsets, key_offsets = self.offsets
        longest_query, longest_key = self.longest
        window = (layer.window - 1 if layer.window else -1, 0)
        output = varlen_attn(
            query.contiguous(), key, value, query_offsets, key_offsets, longest_query, longest_key,
            scale=layer.scale, window_size=window, **_GROUPED,
        )  # fmt: skip
        assert isinstance(output, Tensor)
        return output


class _Blocks:
    """Attends on any device, by batching spans that have equal prefix lengths and similar own lengths into blocks.

    Spans are padded on the right. A causal mask already hides such padding, so a whole block shares one mask.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.max_short = MAX_KEYS if device.type == "cpu" else 0
        """Up to this many keys, `short_attention` is used."""
        self.shapes: list[tuple[int, int, int]] = []
        """Each block's number of spans, and the queries and keys of each span."""
        self.biases: dict[tuple[int, int, int | None], Tensor] = {}
        query_rows: list[int] = []
        key_rows: list[int] = []
        output_rows = [0] * spans[-1].rows.stop
        for block in _similar(spans):
            own, prefix = len(block[0].rows), len(block[0].prefix)
            # If the prefix is the shorter part, it is less work to include its queries too. That makes the problem
            # square, so the causal kernel needs no mask.
            queries = prefix + own if own > prefix and prefix + own > self.max_short else own
            for span in block:
                rows = [*span.prefix, *span.rows] + [span.rows[-1]] * (own - len(span.rows))
                key_rows += rows
                query_rows += rows[-queries:]
                first = len(query_rows) - own
                output_rows[span.rows.start : span.rows.stop] = range(first, first + len(span.rows))
            self.shapes.append((len(block), queries, prefix + own))
        prefix = spans[0].rows.start
        # The shared prefix has no queries. Any query can stand in for them, since outputs at prefix rows are dropped.
        self.query_rows = (to_device(query_rows, device) - prefix).clamp_(min=0)
        self.key_rows = to_device(key_rows, device)
        self.output_rows = to_device(output_rows[prefix:], device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        # All blocks share one gather and one split. Slicing would allocate a full-size gradient for every block.
        queries = query.index_select(0, self.query_rows).split([count * rows for count, rows, _ in self.shapes])
        key_sizes = [count * rows for count, _, rows in self.shapes]
        keys, values = (states.index_select(0, self.key_rows).split(key_sizes) for states in (key, value))
        outputs = []
        for (count, query_length, key_length), *block in zip(self.shapes, queries, keys, values, strict=True):
            q, k, v = (states.unflatten(0, (count, -1)).transpose(1, 2) for states in block)
            bias = self._bias(query_length, key_length, layer, query)
            if bias is not None and key_length <= self.max_short and layer.softcap is None:
                output = short_attention(q, k, v, bias, layer.scale)
            else:
                output = masked_attention(q, k, v, bias, layer)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.output_rows)

    def _bias(self, queries: int, keys: int, layer: Layer, like: Tensor) -> Tensor | None:
        """Returns a [queries, keys] mask to add to the scores, or None where the kernel's own causal mask will do."""
        window = layer.window if layer.window and layer.window < keys else None
        if queries == keys > self.max_short and window is None and layer.softcap is None:
            return None
        if (queries, keys, window) not in self.biases:
            visible = like.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
            if window:
                visible = visible.triu(keys - queries - window + 1)
            self.biases[queries, keys, window] = like.new_zeros(queries, keys).masked_fill(~visible, -torch.inf)
        return self.biases[queries, keys, window]


def _similar(spans: Sequence[Span]) -> list[list[Span]]:
    """Groups spans into blocks that need little padding. Each block has its longest span first."""
    by_prefix: dict[int, list[list[Span]]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: -len(span.rows)):
        blocks = by_prefix[len(span.prefix)]
        if not blocks or len(blocks[-1][0].rows) > _MAX_PADDING * len(span.rows) + 8:
            blocks.append([])
        blocks[-1].append(span)
    return [block for blocks in by_prefix.values() for block in blocks]
