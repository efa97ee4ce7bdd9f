"""Dividing rollouts over ranks and micro-batches, and laying a micro-batch out with each prompt once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from llm_rl.records import Rollout


@dataclass(frozen=True, slots=True)
class Span:
    """The rows of a packed sequence that one prompt or completion takes, and the rows of the prompt before it."""

    rows: range
    prefix: Sequence[int] = ()


@dataclass
class Layout:
    """Prompts and completions in one row of tokens, with no padding."""

    prefix: int = 0
    """The tokens before the first span, which are computed apart. Only `spans` counts them in its row numbers."""
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    predicting_rows: list[int] = field(default_factory=list)
    """For each completion token in turn, the row whose output predicts it."""

    def add(self, token_ids: Sequence[int], prefix: Sequence[int] = ()) -> range:
        start = self.prefix + len(self.token_ids)
        rows = range(start, start + len(token_ids))
        self.token_ids += token_ids
        self.positions += range(len(prefix), len(prefix) + len(rows))
        if rows:
            self.spans.append(Span(rows, prefix))
        return rows


def lay_out(rollouts: Sequence[Rollout], prefix: int = 0) -> Layout:
    layout = Layout(prefix)
    for prompt_ids, siblings in groupby(rollouts, key=lambda rollout: rollout.prompt_ids):
        prompt = [*range(prefix), *layout.add(prompt_ids[prefix:], range(prefix))]
        for rollout in siblings:
            # The prompt's last row predicts the first token, and the last token predicts nothing.
            rows = layout.add(rollout.episode.token_ids[:-1], prompt)
            layout.predicting_rows += [row - prefix for row in (prompt[-1], *rows)]
    return layout


@dataclass
class _Bundle:
    members: list[int]
    tokens: int


def plan_micro_batches(rollouts: Sequence[Rollout], budget: int, ranks: int, shared: bool) -> list[list[list[int]]]:
    """Indices into `rollouts`, by rank and micro-batch. Empty micro-batches give every rank the same number.

    `shared` says that a prompt is computed once; otherwise every rollout is a row, padded to the longest.
    A micro-batch exceeds `budget` only where one rollout does so alone.
    """
    if shared:
        total = sum(piece.tokens for piece in _pieces(rollouts, budget))
        pieces = _pieces(rollouts, min(budget, -(-total // ranks)))
    else:
        pieces = [_Bundle([index], len(r.prompt_ids) + len(r) - 1) for index, r in enumerate(rollouts)]
    shares: list[list[_Bundle]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        lightest = loads.index(min(loads))
        shares[lightest].append(piece)
        loads[lightest] += piece.tokens
    plans = [_first_fit(share, budget) if shared else _padded_rows(share, budget) for share in shares]
    passes = max(map(len, plans))
    return [plan + [[] for _ in range(passes - len(plan))] for plan in plans]


def _pieces(rollouts: Sequence[Rollout], budget: int) -> list[_Bundle]:
    """Runs of rollouts with one prompt, cut where they would outgrow the budget."""
    pieces: list[_Bundle] = []
    for index, rollout in enumerate(rollouts):
        own = len(rollout) - 1
        if not index or rollout.prompt_ids != rollouts[index - 1].prompt_ids or pieces[-1].tokens + own > budget:
            pieces.append(_Bundle([], len(rollout.prompt_ids)))
        pieces[-1].members.append(index)
        pieces[-1].tokens += own
    return pieces


def _first_fit(pieces: list[_Bundle], budget: int) -> list[list[int]]:
    batches: list[_Bundle] = []
    for piece in pieces:
        batch = next((batch for batch in batches if batch.tokens + piece.tokens <= budget), None)
        if batch is None:
            batches.append(batch := _Bundle([], 0))
        batch.members += piece.members
        batch.tokens += piece.tokens
    return [sorted(batch.members) for batch in batches]


def _padded_rows(longest_first: list[_Bundle], budget: int) -> list[list[int]]:
    batches, start = [], 0
    while start < len(longest_first):
        stop = start + max(1, budget // longest_first[start].tokens)
        batches.append([row.members[0] for row in longest_first[start:stop]])
        start = stop
    return batches
