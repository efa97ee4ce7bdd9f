"""The sampler gap, as the samplers' tests measure it."""

import torch

from llm_rl.records import rollouts_of


@torch.no_grad()
def token_gaps(groups, score):
    """Returns each token's absolute difference between its sampled log-probability and that from `score(rollouts)`."""
    rollouts = rollouts_of(groups)
    sampled = torch.tensor([value for rollout in rollouts for value in rollout.episode.logprobs])
    return (score(rollouts).cpu() - sampled).abs()
