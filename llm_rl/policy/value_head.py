"""A critic on the policy's own trunk, for `gae`."""

from typing import Any

import torch
from torch import Tensor, nn

from llm_rl.policy.scorers import FastScorer, Inputs, Scorer


class WithValues(nn.Module):
    """A scorer that can also value the state before each token, from what its output layer is given."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer, model = scorer, scorer.model
        width = model.get_output_embeddings().in_features
        self.value_head = nn.Linear(width, 1, device=model.device, dtype=model.dtype)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs: Inputs, temperature: float, with_values: bool = False) -> Tensor:
        """With values, it is [log-probabilities and values, tokens]."""
        if not with_values:
            return self.scorer(inputs, temperature)
        scorer, given = self.scorer, list[Any]()
        layer = scorer.output_layer if isinstance(scorer, FastScorer) else scorer.model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0])):
            logprobs = scorer(inputs, temperature)
        hidden = given[0] if isinstance(scorer, FastScorer) else given[0].flatten(0, 1)[inputs.predicting_rows]
        return torch.stack([logprobs, self.value_head(hidden)[:, 0].float()])
