"""A model with 4 tokens and completions of up to 3, as a finite MDP. A policy is a [states, tokens] table."""

import random
from itertools import product

import torch

from tests import tiny

TOKENS = 4
HORIZON = 3
PROMPT = (tiny.EOS,)  # no other state ends in this token, so the model can tell the first state from the rest
STATES = [
    state for length in range(HORIZON) for state in product(range(TOKENS), repeat=length) if tiny.EOS not in state
]
PLACE = {state: place for place, state in enumerate(STATES)}
COMPLETIONS = [(*state, token) for state in STATES for token in range(TOKENS) if (*state, token) not in PLACE]
BEST = (3, 0, 2)
# Each token in its right place counts, so that no other completion is a local optimum.
REWARDS = {c: 0.3 * sum(map(int.__eq__, c, BEST)) + 0.1 * random.Random(repr(c)).random() for c in COMPLETIONS}


def random_policy(seed, scale=1.0):
    return scale * torch.randn(len(STATES), TOKENS, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def policy_of(model):
    """Returns the model's policy table, with gradients."""
    return torch.stack([model(torch.tensor([[*PROMPT, *state]])).logits[0, -1] for state in STATES]).double().softmax(1)


def action_values(policy):
    rows = {}
    for state in reversed(STATES):
        ahead = [(*state, token) for token in range(TOKENS)]
        rows[state] = torch.stack(
            [policy[PLACE[s]] @ rows[s] if s in PLACE else torch.tensor(REWARDS[s], dtype=torch.float64) for s in ahead]
        )
    return torch.stack([rows[state] for state in STATES])


def value(policy):
    return policy[0] @ action_values(policy)[0]


def advantages(policy):
    values = action_values(policy)
    return values - (policy * values).sum(1, keepdim=True)


def chance(policy, tokens):
    factors = [policy[PLACE[tokens[:place]], token] for place, token in enumerate(tokens)]
    return torch.stack([policy.new_ones(()), *factors]).prod()


def occupancy(policy):
    return torch.stack([chance(policy, state) for state in STATES])


def surrogate(new, old):
    return occupancy(old) @ (new * advantages(old)).sum(1)


def policy_iteration(policy):
    """Returns every policy that policy iteration visits, from `policy` to the optimum."""
    path = [policy]
    while len(path) < 2 or not torch.equal(path[-1], path[-2]):
        path.append(torch.eye(TOKENS, dtype=torch.float64)[action_values(path[-1]).argmax(1)])
    return path
