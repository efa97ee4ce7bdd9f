"""Per-token log-probabilities of rollouts: the fast path, the plain path, and the choice between them."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError, briefly, is_out_of_memory
from llm_rl.policy.devices import to_device
from llm_rl.policy.ops.attention import IMPLEMENTATION, Attend, PackedAttention
from llm_rl.policy.ops.fusion import fuse, unfuse
from llm_rl.policy.ops.output_layer import OutputLayer, capped_logits
from llm_rl.policy.packing import lay_out
from llm_rl.policy.probe import disagreement, take_reading
from llm_rl.policy.shards import gathering_on_use
from llm_rl.records import Rollout

log = logging.getLogger(__name__)

# An architecture joins this list only with a parity test in tests/policy/test_scorers.py.
FAST_ARCHITECTURES = frozenset(
    {"gemma2", "gemma3_text", "gpt2", "llama", "mistral", "mixtral", "olmo2", "qwen2", "qwen3", "qwen3_moe"}
)

_PLAIN_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Inputs:
    """One micro-batch on the device, ready for any number of passes."""

    token_ids: Tensor
    predicting_rows: Tensor
    targets: Tensor
    model_arguments: dict[str, Any]


class _Scorer(nn.Module):
    """`forward(prepare(rollouts), temperature)` gives the rollouts' log-probabilities, end to end, in fp32.

    One `forward` runs the trunk and the output layer, as a sharded engine requires.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return to_device(values, self.model.device)

    def _targets(self, rollouts: Sequence[Rollout]) -> Tensor:
        return self.tensor([token for rollout in rollouts for token in rollout.episode.token_ids])


class FastScorer(_Scorer):
    """Each prompt once, no padding, and no logits for prompt positions."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.set_attn_implementation(IMPLEMENTATION)
        fuse(model)
        softcap = getattr(model.config, "final_logit_softcapping", None)
        self.output_layer = OutputLayer(model.get_output_embeddings().weight, softcap)

    def prepare(self, rollouts: Sequence[Rollout], prefix: int = 0) -> Inputs:
        layout = lay_out(rollouts, prefix)
        attend = PackedAttention(layout.spans, self.model.device)
        arguments = {"positions": self.tensor([layout.positions]), "attend": attend}
        rows = self.tensor(layout.predicting_rows)
        return Inputs(self.tensor([layout.token_ids]), rows, self._targets(rollouts), arguments)

    def trunk(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.model.base_model(input_ids=token_ids, position_ids=positions, use_cache=False, attend=attend)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """All logits of a few rows, for sampling."""
        return capped_logits(self.model.get_output_embeddings()(hidden), self.output_layer.softcap)

    def forward(self, inputs: Inputs, temperature: float) -> Tensor:
        hidden = self.trunk(inputs.token_ids, **inputs.model_arguments)[0]
        return self.output_layer(hidden.index_select(0, inputs.predicting_rows), inputs.targets, temperature)


class PlainScorer(_Scorer):
    """Right-padded rows through the model's own logits. It holds for any causal model."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.can_trim_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def prepare(self, rollouts: Sequence[Rollout]) -> Inputs:
        rows = [self.tensor([*rollout.prompt_ids, *rollout.episode.token_ids[:-1]]) for rollout in rollouts]
        token_ids = pad_sequence(rows, batch_first=True)
        arguments: dict[str, Any] = {
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        }
        skipped = min(len(rollout.prompt_ids) for rollout in rollouts) - 1 if self.can_trim_logits else 0
        kept = token_ids.shape[1] - skipped
        if skipped:
            arguments["logits_to_keep"] = kept
        predicting_rows = [
            row * kept + len(rollout.prompt_ids) - 1 - skipped + offset
            for row, rollout in enumerate(rollouts)
            for offset in range(len(rollout))
        ]
        return Inputs(token_ids, self.tensor(predicting_rows), self._targets(rollouts), arguments)

    def logits(self, inputs: Inputs, model: Callable[..., Any]) -> Tensor:
        """[completion tokens, vocabulary]."""
        logits = model(input_ids=inputs.token_ids, use_cache=False, **inputs.model_arguments).logits
        return logits.flatten(0, 1).index_select(0, inputs.predicting_rows)

    def forward(self, inputs: Inputs, temperature: float) -> Tensor:
        logits = self.logits(inputs, self.model)
        chunks = zip(logits.split(_PLAIN_CHUNK_ROWS), inputs.targets.split(_PLAIN_CHUNK_ROWS), strict=True)
        return torch.cat([checkpoint(_chosen, *chunk, temperature, use_reentrant=False) for chunk in chunks])


Scorer = FastScorer | PlainScorer


def _chosen(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def twice_differentiable_scorer(model: Any) -> PlainScorer:
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    return PlainScorer(model)


def obstacle_to_fast_path(model: Any) -> str | None:
    """What is known without weights, so that the memory plan can ask it of a skeleton."""
    if model.config.model_type not in FAST_ARCHITECTURES:
        return f"its architecture, {model.config.model_type}, has no fast path"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its output layer has an adapter"
    return None


def choose_scorer(model: Any, ranks: Ranks) -> Scorer:
    """The fast path for a listed architecture that passes a check against its ordinary passes on every rank."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' SDPA path leaves the cap out
    ordinary = model.config._attn_implementation
    objection = obstacle_to_fast_path(model) or next(filter(None, ranks.gather(_start_up_objection(model))), None)
    if objection is None:
        return FastScorer(model)
    model.set_attn_implementation(ordinary)
    unfuse(model)
    log.warning("This model takes the slower plain path: %s.", objection)
    return PlainScorer(model)


def _start_up_objection(model: Any) -> str | None:
    try:
        expected = take_reading(PlainScorer(model))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"This model cannot be trained as it was loaded: {briefly(error)}\n"
            "If a package replaces its layers with inference kernels, turn that off."
        ) from error
    try:
        fast = FastScorer(model)
        with gathering_on_use(fast.output_layer):  # the caller has seen to the model's own modules
            difference = disagreement(take_reading(fast), expected, model.dtype)
    except (RuntimeError, TypeError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        return f"the fast path failed its start-up check ({briefly(error)})"
    return difference and f"the fast path {difference}"
