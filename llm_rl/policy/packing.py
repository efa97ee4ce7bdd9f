"""Divides rollouts among ranks and micro-batches, and packs a micro-batch so that each prompt appears once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from llm_rl.records import Rollout


@dataclass(frozen=True, slots=True)
class Span:
    """The rows that one prompt or one completion takes in a packed sequence. A row is one token's position in it."""

    rows: range
    prefix: Sequence[int] = ()
    """The earlier rows that it also attends to: a completion's prompt, or a prompt's shared prefix."""


@dataclass
class Layout:
    """Prompts and completions packed into one sequence, with no padding.

    The prompt [7, 8] with the completions [1, 2, 3] and [4, 5] becomes:

        token_ids        [7, 8, 1, 2, 4]
        positions        [0, 1, 2, 3, 2]
        predicting_rows  [1, 2, 3, 1, 4]
    """

    prefix_length: int = 0
    """The length of a shared prefix that is computed separately. Only the row numbers in `spans` count its rows."""
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    predicting_rows: list[int] = field(default_factory=list)
    """For each token that the policy drew, in order, the row whose output predicts it."""

    def add(self, token_ids: Sequence[int], prefix: Sequence[int] = ()) -> range:
        """Appends tokens that follow the rows in `prefix`, and returns their own rows."""
        start = self.prefix_length + len(self.token_ids)
        rows = range(start, start + len(token_ids))
        self.token_ids += token_ids
        self.positions += range(len(prefix), len(prefix) + len(rows))
        if rows:
            self.spans.append(Span(rows, prefix))
        return rows


def lay_out(rollouts: Sequence[Rollout], prefix_length: int = 0) -> Layout:
    """Packs `rollouts`, leaving out the first `prefix_length` tokens of each prompt.

    Consecutive rollouts with the same prompt share one copy of it.
    """
    layout = Layout(prefix_length)
    prefix = range(prefix_length)
    for prompt_ids, siblings in groupby(rollouts, key=lambda rollout: rollout.prompt_ids):
        prompt = [*prefix, *layout.add(prompt_ids[prefix_length:], prefix)]
        for rollout in siblings:
            # The prompt's last row predicts the first token, and the last token predicts nothing.
            rows = layout.add(rollout.episode.token_ids[:-1], prompt)
            layout.predicting_rows += [row - prefix_length for row in rollout.episode.only_drawn((prompt[-1], *rows))]
    return layout


@dataclass
class _Bundle:
    """Indices of rollouts that stay together, and the number of positions that they take."""

    members: list[int]
    tokens: int


def plan_micro_batches(rollouts: Sequence[Rollout], budget: int, ranks: int, packed: bool) -> list[list[list[int]]]:
    """Returns indices into `rollouts`, as `plan[rank][micro_batch]`.

    A micro-batch has at most `budget` positions, unless one rollout alone is longer. With `packed`, rollouts share
    their prompt. Otherwise each is a row, padded to the longest. Empty micro-batches give every rank the same number.
    """
    if packed:
        total = sum(piece.tokens for piece in _pieces(rollouts, budget))
        pieces = _pieces(rollouts, min(budget, -(-total // ranks)))
    else:
        pieces = [_Bundle([index], len(r.prompt_ids) + r.computed_positions) for index, r in enumerate(rollouts)]
    shares: list[list[_Bundle]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        lightest = loads.index(min(loads))
        shares[lightest].append(piece)
        loads[lightest] += piece.tokens
    plans = [_first_fit(share, budget) if packed else _padded_rows(share, budget) for share in shares]
    passes = max(map(len, plans))
    return [plan + [[] for _ in range(passes - len(plan))] for plan in plans]


def _pieces(rollouts: Sequence[Rollout], budget: int) -> list[_Bundle]:
    """Returns runs of rollouts that share a prompt, cut wherever a run would exceed the budget."""
    pieces: list[_Bundle] = []
    for index, rollout in enumerate(rollouts):
        own = rollout.computed_positions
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
    batches = []
    start = 0
    while start < len(longest_first):
        stop = start + max(1, budget // longest_first[start].tokens)
        batches.append([row.members[0] for row in longest_first[start:stop]])
        start = stop
    return batches
