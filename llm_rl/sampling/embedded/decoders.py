"""Decoders, which compute next-token logits for a batch of rows. Each distinct prompt is computed only once."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_rl.policy.ops.attention import Layer, PackedAttention
from llm_rl.policy.packing import Layout
from llm_rl.policy.scorers import FastScorer, PlainScorer


class Decoder(Protocol):
    """Holds the KV cache of one batch. Each row is one episode, and rows are dropped as their episodes end."""

    def prefill(self, prompts: Sequence[Sequence[int]], prompt_of_row: Tensor) -> Tensor:
        """Starts row i from `prompts[prompt_of_row[i]]`. Returns the next token's logits: fp32 [rows, vocabulary]."""

    def keep(self, rows: Tensor) -> None:
        """Drops all rows but these. From now on, row i is the former row `rows[i]`."""

    def step(self, tokens: Tensor) -> Tensor:
        """Appends one token to each row, and returns the next token's logits."""


def run_prompts(
    scorer: FastScorer, prompts: Sequence[Sequence[int]], store: Callable[[Tensor, Tensor, Layer], None]
) -> Tensor:
    """Returns the logits of the token after each prompt.

    `store` is called with every layer's keys and values, in which the prompts lie end to end in one row.
    """
    layout = Layout()
    tensor = scorer.tensor
    last_rows = [layout.add(prompt)[-1] for prompt in prompts]
    packed = PackedAttention(layout.spans, scorer.model.device)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        store(key, value, layer)
        return packed(query, key, value, layer)

    hidden = scorer.trunk(tensor([layout.token_ids]), tensor([layout.positions]), attend)
    return scorer.logits(hidden[0, tensor(last_rows)])


class FastDecoder:
    """Caches each prompt once, and reads it once for all the rows that share it. Sampled tokens are cached by row."""

    def __init__(self, scorer: FastScorer, max_new_tokens: int) -> None:
        self._scorer = scorer
        self._max_new_tokens = max_new_tokens
        self._filled = 0
        self._shared: dict[int, Tensor] = {}
        """The prompts' cache, by layer: [keys and values, prompts, heads, columns, head size], padded on the left."""
        self._own: dict[int, Tensor] = {}
        """The sampled tokens' cache, by layer: [keys and values, rows, heads, columns, head size]."""

    def prefill(self, prompts: Sequence[Sequence[int]], prompt_of_row: Tensor) -> Tensor:
        self._lengths = lengths = self._scorer.tensor([len(prompt) for prompt in prompts])
        columns = torch.arange(-max(map(len, prompts)), 0, device=lengths.device)
        # A short prompt's padding holds other prompts' tokens, which the bias masks.
        sources = (lengths.cumsum(0)[:, None] + columns).clamp(min=0)
        self._bias = torch.where(columns >= -lengths[:, None], 0.0, -torch.inf)[:, None, None]
        self._group_rows(prompt_of_row)

        def store(key: Tensor, value: Tensor, layer: Layer) -> None:
            _, heads, _, size = key.shape
            self._shared[layer.index] = torch.cat([key, value])[:, :, sources].transpose(1, 2).contiguous()
            self._own[layer.index] = key.new_empty(2, len(prompt_of_row), heads, self._max_new_tokens, size)

        return run_prompts(self._scorer, prompts, store)[prompt_of_row]

    def keep(self, rows: Tensor) -> None:
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for index, cache in self._own.items():
            cache[:, moved, :, : self._filled] = cache[:, rows[moved], :, : self._filled]
            self._own[index] = cache[:, : len(rows)]
        self._group_rows(self._prompt_of_row[rows])

    def step(self, tokens: Tensor) -> Tensor:
        positions = self._lengths[self._prompt_of_row] + self._filled
        self._filled += 1
        return self._scorer.logits(self._scorer.trunk(tokens[:, None], positions[:, None], self._attend)[:, 0])

    def _group_rows(self, prompt_of_row: Tensor) -> None:
        """Lists each prompt's rows in a table. Short lists are padded with row 0, and those results are ignored."""
        is_its_prompt = F.one_hot(prompt_of_row, len(self._lengths))
        self._prompt_of_row = prompt_of_row
        self._place_of_row = (is_its_prompt.cumsum(0) * is_its_prompt).sum(1) - 1
        self._rows_of_prompt = prompt_of_row.new_zeros(len(self._lengths), int(self._place_of_row.max()) + 1)
        rows = torch.arange(len(prompt_of_row), device=prompt_of_row.device)
        self._rows_of_prompt[prompt_of_row, self._place_of_row] = rows

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Attends to each row's own tokens and to its prompt separately, then mixes the two by their softmax mass."""
        own = self._own[layer.index]
        filled = self._filled
        rows, heads, _, size = key.shape
        own[0, :, :, filled - 1], own[1, :, :, filled - 1] = key[:, :, 0], value[:, :, 0]
        # Query heads that share a key head act as several queries of it, so the cache is read once.
        query = query.reshape(rows, heads, -1, size)
        reach = layer.window or filled + self._bias.shape[-1]
        output, weight = _partial_attention(query, own[:, :, :, max(0, filled - reach) : filled], None, layer)
        if reach > filled:
            seen = slice(filled - reach, None)
            places = (self._prompt_of_row, slice(None), self._place_of_row)
            queries = query[self._rows_of_prompt].transpose(1, 2).flatten(2, 3)
            parts = _partial_attention(queries, self._shared[layer.index][..., seen, :], self._bias[..., seen], layer)
            shared, shared_weight = (part.unflatten(2, (-1, query.shape[2]))[places] for part in parts)
            output = output.float().lerp_(shared.float(), (shared_weight - weight).sigmoid_()[..., None]).to(key.dtype)
        return output.reshape(rows, 1, -1, size)


def _partial_attention(query: Tensor, cache: Tensor, bias: Tensor | None, layer: Layer) -> tuple[Tensor, Tensor]:
    """Returns the attention output over these keys alone, and the logsumexp of their scores."""
    key, value = cache[0], cache[1]
    if query.is_cpu and layer.softcap is None:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=layer.scale)
    scores = query.float() @ key.float().mT * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    if bias is not None:
        scores += bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


class PlainDecoder:
    """Uses the model's own cache and logits. Prompts must be equally long, or recurrent layers would read padding."""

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
