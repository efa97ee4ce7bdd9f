"""Next-token logits for a shrinking set of rows. Each distinct prompt is computed once."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from llm_rl.policy.attention import Layer, PackedAttention, masked_attention
from llm_rl.policy.packing import Layout
from llm_rl.policy.scorers import FastScorer, PlainScorer


class Decoder(Protocol):
    def prefill(self, prompts: Sequence[Sequence[int]], prompt_of_row: Tensor) -> Tensor:
        """fp32 [rows, vocabulary]."""

    def keep(self, rows: Tensor) -> None:
        """From now on, row i is the former row `rows[i]`."""

    def step(self, tokens: Tensor) -> Tensor:
        """Appends one token a row."""


def run_prompts(
    scorer: FastScorer, prompts: Sequence[Sequence[int]], store: Callable[[Tensor, Tensor, Layer], None]
) -> Tensor:
    """Each prompt's logits. `store` gets every layer's keys and values, with the prompts end to end in one row."""
    layout, tensor = Layout(), scorer.tensor
    last_rows = [layout.add(prompt)[-1] for prompt in prompts]
    packed = PackedAttention(layout.spans, scorer.model.device)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        store(key, value, layer)
        return packed(query, key, value, layer)

    hidden = scorer.trunk(tensor([layout.token_ids]), tensor([layout.positions]), attend)
    return scorer.output_layer.logits(hidden[0, tensor(last_rows)])


class FastDecoder:
    """Keeps its own preallocated cache, in which all prompts end at the same column."""

    def __init__(self, scorer: FastScorer, max_new_tokens: int) -> None:
        self._scorer, self._max_new_tokens = scorer, max_new_tokens
        self._cache: dict[int, Tensor] = {}
        """By layer: [keys and values, rows, heads, columns, head size]."""

    def prefill(self, prompts: Sequence[Sequence[int]], prompt_of_row: Tensor) -> Tensor:
        self._filled = width = max(map(len, prompts))
        lengths = self._scorer.tensor([len(prompt) for prompt in prompts])
        self._positions, ends = lengths[prompt_of_row], lengths.cumsum(0)
        # Columns before a short prompt repeat other rows of the layout; the bias hides them.
        sources = (ends[prompt_of_row, None] + torch.arange(-width, 0, device=ends.device)).clamp(min=0)

        def store(key: Tensor, value: Tensor, layer: Layer) -> None:
            _, heads, _, size = key.shape
            cache = key.new_empty(2, len(sources), heads, width + self._max_new_tokens, size)
            cache[:, :, :, :width] = torch.cat([key, value])[:, :, sources].transpose(1, 2)
            self._cache[layer.index] = cache

        return run_prompts(self._scorer, prompts, store)[prompt_of_row]

    def keep(self, rows: Tensor) -> None:
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for index, cache in self._cache.items():
            cache[:, moved, :, : self._filled] = cache[:, rows[moved], :, : self._filled]
            self._cache[index] = cache[:, : len(rows)]
        self._positions = self._positions[rows]

    def step(self, tokens: Tensor) -> Tensor:
        self._filled += 1
        age = torch.arange(self._filled - 1, -1, -1, device=tokens.device)
        bias = torch.where(age <= self._positions[:, None], 0.0, -torch.inf)[:, None, None].to(self._scorer.model.dtype)

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            cache = self._cache[layer.index]
            cache[0, :, :, self._filled - 1], cache[1, :, :, self._filled - 1] = key[:, :, 0], value[:, :, 0]
            seen = slice(max(0, self._filled - (layer.window or self._filled)), self._filled)
            # Query heads that share a key head act as several queries of it, so the cache is read once.
            rows, heads, _, size = key.shape
            keys, values = cache[:, :, :, seen]
            output = masked_attention(query.reshape(rows, heads, -1, size), keys, values, bias[..., seen], layer)
            return output.reshape(rows, 1, -1, size)

        hidden = self._scorer.trunk(tokens[:, None], self._positions[:, None], attend)
        self._positions = self._positions + 1
        return self._scorer.output_layer.logits(hidden[:, 0])


class PlainDecoder:
    """Uses the model's own cache and logits. Prompts must be equally long: recurrent layers would read padding."""

    def __init__(self, scorer: PlainScorer) -> None:
        self._scorer = scorer
        self._options = {"logits_to_keep": 1} if scorer.can_trim_logits else {}
        self._cache: dict[str, Any] = {}

    def prefill(self, prompts: Sequence[Sequence[int]], prompt_of_row: Tensor) -> Tensor:
        self._tokens = self._scorer.tensor(prompts)
        logits = self._run(self._tokens)
        self.keep(prompt_of_row)
        return logits[prompt_of_row]

    def keep(self, rows: Tensor) -> None:
        self._tokens = self._tokens[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        return self._run(tokens[:, None] if self._cache else self._tokens)

    def _run(self, tokens: Tensor) -> Tensor:
        output = self._scorer.model(input_ids=tokens, use_cache=True, **self._options, **self._cache)
        # A model without a cache that can drop rows is run from the start for each token.
        self._cache = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
        return output.logits[:, -1].float()
