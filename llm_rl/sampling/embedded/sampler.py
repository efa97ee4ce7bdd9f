"""A small sampler for machines without vLLM. It decodes through a transformers model, normally the trainer's own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from llm_rl.distributed import interrupts
from llm_rl.errors import TrainingError
from llm_rl.policy.description import cache_bytes_per_token
from llm_rl.policy.devices import has_triton
from llm_rl.policy.scorers import PlainScorer, Scorer
from llm_rl.records import Episode, Group
from llm_rl.sampling.embedded.decoders import Decoder, FastDecoder, PlainDecoder
from llm_rl.sampling.embedded.prepacked import prepacked
from llm_rl.sampling.protocol import Request, Sampler

MAX_ROWS = 512
_MAX_PREFILL_TOKENS = 16_384


@dataclass
class _Row:
    """One completion. It has its own random numbers, so that it does not depend on its neighbours in the batch."""

    request: Request
    random: np.random.Generator
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return tuple(self.request.prompt.token_ids)


class EmbeddedSampler(Sampler):
    def __init__(self, scorer: Scorer, stop_ids: frozenset[int], cache_bytes: int) -> None:
        self._scorer, self._stop_ids, self._version = scorer, stop_ids, 0
        self._cache_tokens = cache_bytes // cache_bytes_per_token(scorer.model.config, scorer.model.dtype)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        own = self._scorer.model.state_dict()
        for name, tensor in weights:
            if name not in own:
                raise TrainingError(f"The sampler's model has no tensor named {name}.")
            if own[name].data_ptr() != tensor.data_ptr():
                own[name].copy_(tensor)
        self._version = version

    def sample(self, requests: Sequence[Request]) -> list[Group]:
        groups = [[_Row(r, np.random.default_rng(r.seed + index)) for index in range(r.count)] for r in requests]
        with torch.no_grad(), prepacked(self._scorer.model):
            for wave in self._waves([row for rows in groups for row in rows]):
                self._decode(wave)
        return [
            Group(
                request.prompt,
                [Episode(r.token_ids, r.logprobs, "length" if not self._stopped(r) else "end_token") for r in rows],
                self._version,
            )
            for request, rows in zip(requests, groups, strict=True)
        ]

    def release_memory(self) -> None:
        """The cache lives only while `sample` runs."""

    def close(self) -> None:
        """The model is the trainer's to free."""

    def _stopped(self, row: _Row) -> bool:
        return row.token_ids[-1] in self._stop_ids

    def _waves(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        """Batches that fit in memory, longest prompts first so that those in a batch are alike."""
        new_tokens = max((row.request.max_new_tokens for row in rows), default=0)
        wave: list[_Row] = []
        prompts: set[tuple[int, ...]] = set()
        for row in sorted(rows, key=lambda row: -len(row.request.prompt.token_ids)):
            if wave:
                width = len(wave[0].request.prompt.token_ids)
                full = len(wave) >= min(MAX_ROWS, self._cache_tokens // (width + new_tokens))
                too_long = row.prompt_ids not in prompts and (len(prompts) + 1) * width > _MAX_PREFILL_TOKENS
                needs_padding = isinstance(self._scorer, PlainScorer) and len(row.prompt_ids) < width
                if full or too_long or needs_padding:
                    yield wave
                    wave, prompts = [], set()
            wave.append(row)
            prompts.add(row.prompt_ids)
        if wave:
            yield wave

    def _decoder(self, max_new_tokens: int) -> Decoder:
        if isinstance(self._scorer, PlainScorer):
            return PlainDecoder(self._scorer)
        if not has_triton(self._scorer.model.device):
            return FastDecoder(self._scorer, max_new_tokens)
        from llm_rl.sampling.embedded.graph_decoder import GraphDecoder

        return GraphDecoder(self._scorer, max_new_tokens)

    def _decode(self, rows: list[_Row]) -> None:
        tensor = self._scorer.tensor
        decoder = self._decoder(max(row.request.max_new_tokens for row in rows))
        prompts: dict[tuple[int, ...], int] = {}
        prompt_of_row = [prompts.setdefault(row.prompt_ids, len(prompts)) for row in rows]
        logits = decoder.prefill(list(prompts), tensor(prompt_of_row))
        while True:
            interrupts.check()
            temperatures = tensor([row.request.temperature for row in rows])
            if any(row.request.top_p < 1 for row in rows):
                keep_nucleus(logits, temperatures, tensor([row.request.top_p for row in rows]))
            tokens, logprobs = draw(logits, temperatures, tensor([row.random.random() for row in rows]))
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                row.token_ids.append(token)
                row.logprobs.append(logprob)
            going = [not self._stopped(row) and len(row.token_ids) < row.request.max_new_tokens for row in rows]
            if not any(going):
                return
            if not all(going):
                order = _fill_gaps(going)
                rows, kept = [rows[index] for index in order], tensor(order)
                tokens = tokens[kept]
                decoder.keep(kept)
            logits = decoder.step(tokens)


def keep_nucleus(logits: Tensor, temperatures: Tensor, top_p: Tensor) -> None:
    """Rules out each token whose likelier ones already reach `top_p`."""
    ordered, places = (logits / temperatures.clamp(min=1e-3)[:, None]).softmax(1).sort(1, descending=True)
    is_outside = (ordered.cumsum(1) - ordered >= top_p[:, None]) & (top_p[:, None] < 1)
    logits.masked_fill_(torch.empty_like(is_outside).scatter_(1, places, is_outside), -torch.inf)


def draw(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """One token a row by inverting the cumulative distribution, and its log-probability. Overwrites `logits`."""
    greedy = temperatures == 0
    likeliest = logits.argmax(1, keepdim=True) if greedy.any() else 0  # slow on a CPU
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(torch.where(greedy, 1.0, temperatures)[:, None]).exp_()
    # A GPU sums in parallel, and in fp32 its rounding would now and then give a step to a token without weight.
    cumulative = weights.cumsum(1, dtype=torch.float64 if weights.is_cuda else None)
    total = cumulative[:, -1:]
    # The threshold is above zero and at most the total, so it always lands on a token that has weight.
    threshold = (1 - uniforms[:, None]).clamp(min=1e-12) * total
    drawn = torch.searchsorted(cumulative, threshold).clamp(max=logits.shape[1] - 1)
    tokens = torch.where(greedy[:, None], likeliest, drawn)
    return tokens[:, 0], (weights.gather(1, tokens) / total).log()[:, 0]


def _fill_gaps(going: list[bool]) -> list[int]:
    """The rows that go on, ordered so that few move: the last ones take the places of finished ones."""
    count = sum(going)
    spare = (index for index in range(count, len(going)) if going[index])
    return [index if going[index] else next(spare) for index in range(count)]
