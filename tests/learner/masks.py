"""Episodes with tokens that the policy did not draw, and the naive computations over the drawn ones."""

import random
from dataclasses import replace

import torch

from tests import tiny


def with_random_masks(rollouts, seed=0):
    """Marks about half the tokens as not drawn. Every fourth rollout keeps no mask, so that batches are mixed."""
    rng = random.Random(seed)
    masked = []
    for index, rollout in enumerate(rollouts):
        mask = [rng.random() < 0.5 for _ in rollout.episode.token_ids]
        mask[rng.randrange(len(mask))] = True
        masked.append(rollout if index % 4 == 3 else with_mask(rollout, mask))
    return masked


def with_mask(rollout, mask):
    logprobs = [value for value, drawn in zip(rollout.episode.logprobs, mask, strict=True) if drawn]
    episode = replace(rollout.episode, mask=mask, logprobs=logprobs)
    return replace(rollout, episode=episode, advantages=rollout.advantages[: sum(mask)])


def mask_of(rollout):
    return torch.tensor(rollout.episode.mask or [True] * len(rollout.episode.token_ids))


def naive_logprobs(model, rollouts):
    """Scores every token in one padded batch, and returns each rollout's drawn ones."""
    return [row[mask_of(rollout)] for rollout, row in zip(rollouts, tiny.naive_logprobs(model, rollouts), strict=True)]


def naive_gradient(model, rollouts, aggregation="token"):
    """Returns the gradient of the first update's loss, in which the ratio is 1 and the KL is 0."""
    terms = [r.advantages[0] * row for r, row in zip(rollouts, naive_logprobs(model, rollouts), strict=True)]
    if aggregation == "completion":
        terms = [row.mean(0, keepdim=True) for row in terms]
    return tiny.gradient_of(-torch.cat(terms).mean(), model)
