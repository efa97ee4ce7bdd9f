"""A small sampler for machines without vLLM. It decodes through a transformers model, normally the trainer's own."""

from collections.abc import Collection, Generator, Iterable, Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from llm_rl.distributed import interrupts
from llm_rl.errors import TrainingError
from llm_rl.policy.description import cache_bytes_per_token
from llm_rl.policy.devices import has_triton
from llm_rl.policy.scorers import PlainScorer, Scorer
from llm_rl.records import Group
from llm_rl.sampling.embedded.decoders import Decoder, FastDecoder, PlainDecoder
from llm_rl.sampling.embedded.prepacked import prepacked
from llm_rl.sampling.open_group import OpenGroup
from llm_rl.sampling.protocol import Request, Sampler, Ticket
from llm_rl.sampling.stopping import StopRule

MAX_ROWS = 512
_MAX_PREFILL_TOKENS = 16_384


class _Row:
    """One unfinished episode in a batch. It has its own random numbers, so the other rows do not affect it."""

    def __init__(self, group: OpenGroup, index: int) -> None:
        self.group = group
        self.index = index
        self.request = group.request
        self.context = tuple(group.context(index))
        self.max_new_tokens = group.tokens_left(index)
        self.random = np.random.default_rng(self.request.seed + index)
        # Each token takes one random number. Skipping those already used continues a suspended episode exactly.
        self.random.random(len(group.episodes[index].token_ids))


class EmbeddedSampler(Sampler):
    """Decodes in batches that shrink as episodes end. A new request waits until the earlier ones have finished."""

    def __init__(self, scorer: Scorer, stop_rule: StopRule, cache_bytes: int) -> None:
        self._scorer = scorer
        self._stop_rule = stop_rule
        self._cache_tokens = cache_bytes // cache_bytes_per_token(scorer.model.config, scorer.model.dtype)
        self._version = 0
        self._tickets = count()
        self._groups: dict[Ticket, OpenGroup] = {}
        self._decoding: Generator[bool] | None = None
        """The decoding that is under way, which holds the KV cache. `take_finished` drives it."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        own = self._scorer.model.state_dict()
        for name, tensor in weights:
            if name not in own:
                raise TrainingError(f"The sampler's model has no tensor named {name}.")
            if own[name].data_ptr() != tensor.data_ptr():
                own[name].copy_(tensor)
        self._version = version

    def submit(self, request: Request) -> Ticket:
        ticket = next(self._tickets)
        self._groups[ticket] = OpenGroup(request, self._stop_rule)
        return ticket

    @torch.no_grad()
    def take_finished(self, tickets: Collection[Ticket], at_least: int = 1) -> dict[Ticket, Group]:
        at_least = min(at_least, len(tickets))
        while len(finished := [ticket for ticket in tickets if not self._groups[ticket].unfinished]) < at_least:
            self._decoding = self._decoding or self._decode_unfinished()
            if not next(self._decoding, False):
                self._decoding = None
        if not any(group.unfinished for group in self._groups.values()):
            self.release_memory()
        return {ticket: self._groups.pop(ticket).result() for ticket in finished}

    def suspend(self) -> dict[Ticket, Request]:
        self.release_memory()
        unfinished = [ticket for ticket, group in self._groups.items() if group.unfinished]
        return {ticket: self._groups.pop(ticket).remainder() for ticket in unfinished}

    def release_memory(self) -> None:
        if self._decoding:
            self._decoding.close()
        self._decoding = None

    def close(self) -> None:
        self.release_memory()  # the model is the trainer's to free

    def _decode_unfinished(self) -> Generator[bool]:
        """Decodes every episode that is unfinished now. Yields True after each pass that finishes a group."""
        rows = [_Row(group, index) for group in self._groups.values() for index in group.unfinished]
        with prepacked(self._scorer.model):
            for batch in self._batches(rows):
                yield from self._decode(batch)

    def _batches(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        """Yields batches that fit in memory. Rows are sorted by length, so that those in a batch are alike."""
        new_tokens = max(row.max_new_tokens for row in rows)
        batch: list[_Row] = []
        contexts: set[tuple[int, ...]] = set()
        for row in sorted(rows, key=lambda row: -len(row.context)):
            if batch:
                width = len(batch[0].context)
                is_full = len(batch) >= min(MAX_ROWS, self._cache_tokens // (width + new_tokens))
                is_too_long = row.context not in contexts and (len(contexts) + 1) * width > _MAX_PREFILL_TOKENS
                needs_padding = isinstance(self._scorer, PlainScorer) and len(row.context) < width
                if is_full or is_too_long or needs_padding:
                    yield batch
                    batch, contexts = [], set()
            batch.append(row)
            contexts.add(row.context)
        yield batch

    def _decoder(self, max_new_tokens: int) -> Decoder:
        if isinstance(self._scorer, PlainScorer):
            return PlainDecoder(self._scorer)
        if not has_triton(self._scorer.model.device):
            return FastDecoder(self._scorer, max_new_tokens)
        from llm_rl.sampling.embedded.graph_decoder import GraphDecoder

        return GraphDecoder(self._scorer, max_new_tokens)

    def _decode(self, rows: list[_Row]) -> Iterator[bool]:
        tensor = self._scorer.tensor
        decoder = self._decoder(max(row.max_new_tokens for row in rows))
        contexts: dict[tuple[int, ...], int] = {}
        context_of_row = [contexts.setdefault(row.context, len(contexts)) for row in rows]
        logits = decoder.prefill(list(contexts), tensor(context_of_row))
        while True:
            interrupts.check()
            temperatures = tensor([row.request.temperature for row in rows])
            if any(row.request.top_p < 1 for row in rows):
                keep_nucleus(logits, temperatures, tensor([row.request.top_p for row in rows]))
            tokens, logprobs = draw(logits, temperatures, tensor([row.random.random() for row in rows]))
            goes_on = [
                not row.group.extend(row.index, [token], [logprob], self._version)
                for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True)
            ]
            if not all(goes_on):
                if not all(row.group.unfinished for row in rows):
                    yield True
                if not any(goes_on):
                    return
                order = _fill_gaps(goes_on)
                rows = [rows[index] for index in order]
                kept = tensor(order)
                tokens = tokens[kept]
                decoder.keep(kept)
            logits = decoder.step(tokens)


def keep_nucleus(logits: Tensor, temperatures: Tensor, top_p: Tensor) -> None:
    """Sets a token's logit to -inf, in place, if the likelier tokens together already reach `top_p`."""
    ordered, places = (logits / temperatures.clamp(min=1e-3)[:, None]).softmax(1).sort(1, descending=True)
    is_outside = (ordered.cumsum(1) - ordered >= top_p[:, None]) & (top_p[:, None] < 1)
    logits.masked_fill_(torch.empty_like(is_outside).scatter_(1, places, is_outside), -torch.inf)


def draw(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one token for each row, and its log-probability. Overwrites `logits`.

    It inverts the cumulative distribution at `uniforms`, which has one random number in [0, 1) for each row.
    """
    greedy = temperatures == 0
    likeliest = logits.argmax(1, keepdim=True) if greedy.any() else 0  # slow on a CPU
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(torch.where(greedy, 1.0, temperatures)[:, None]).exp_()
    # A GPU sums in parallel. In fp32, its rounding would now and then let a token of zero weight be drawn.
    cumulative = weights.cumsum(1, dtype=torch.float64 if weights.is_cuda else None)
    total = cumulative[:, -1:]
    # The threshold is above zero and at most the total, so it always lands on a token that has weight.
    threshold = (1 - uniforms[:, None]).clamp(min=1e-12) * total
    drawn = torch.searchsorted(cumulative, threshold).clamp(max=logits.shape[1] - 1)
    tokens = torch.where(greedy[:, None], likeliest, drawn)
    return tokens[:, 0], (weights.gather(1, tokens) / total).log()[:, 0]


def _fill_gaps(goes_on: list[bool]) -> list[int]:
    """Returns the rows that go on, ordered so that few move: the last ones take the places of finished ones."""
    remaining = sum(goes_on)
    last_rows = (index for index in range(remaining, len(goes_on)) if goes_on[index])
    return [index if goes_on[index] else next(last_rows) for index in range(remaining)]
