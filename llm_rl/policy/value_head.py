"""The critic for `gae`: a linear head on the policy's own trunk."""

import torch
from torch import Tensor, nn

from llm_rl.policy.scorers import FastScorer, Inputs, Scorer


class WithValues(nn.Module):
    """Wraps a scorer with a value head, which reads the same hidden states as the output layer."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        model = scorer.model
        width = model.get_output_embeddings().in_features
        self.value_head = nn.Linear(width, 1, device=model.device, dtype=model.dtype)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs: Inputs, temperature: float, with_values: bool = False) -> Tensor:
        """Returns [tokens] log-probabilities. `with_values` makes it [2, tokens], with the states' values second."""
        if not with_values:
            return self.scorer(inputs, temperature)
        scorer = self.scorer
        given: list[Tensor] = []
        layer = scorer.output_layer if isinstance(scorer, FastScorer) else scorer.model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0])):
            logprobs = scorer(inputs, temperature)
        hidden = given[0] if isinstance(scorer, FastScorer) else given[0].flatten(0, 1)[inputs.predicting_rows]
        return torch.stack([logprobs, self.value_head(hidden)[:, 0].float()])
