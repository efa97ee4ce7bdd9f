"""Scorers compute the log-probabilities of rollouts' tokens. There is a fast one, and a plain one for any model."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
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
from llm_rl.policy.shards import gathering_on_use
from llm_rl.policy.startup_check import disagreement, take_reading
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
    """[1, positions] on the fast path, and [rollouts, longest] on the plain path."""
    predicting_rows: Tensor
    """[drawn tokens]: for each, the row of the model's flattened output that predicts it."""
    targets: Tensor
    """[drawn tokens]: their ids."""
    model_arguments: dict[str, Any]
    has_undrawn_tokens: bool = False
    """Whether the plain path must keep some of the episodes' positions away from the output layer."""


class _Scorer(nn.Module):
    """`scorer(scorer.prepare(rollouts), temperature)` returns fp32 log-probabilities of the drawn tokens, end to end.

    One `forward` call runs both the trunk and the output layer, as DeepSpeed requires.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def tensor(self, values: Sequence[Any]) -> Tensor:
        """Returns `values` as a tensor on the model's device."""
        return to_device(values, self.model.device)

    def _targets(self, rollouts: Sequence[Rollout]) -> Tensor:
        return self.tensor([token for rollout in rollouts for token in rollout.episode.drawn_ids])


class FastScorer(_Scorer):
    """The fast path: it computes each prompt once, uses no padding, and makes logits only for drawn tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.set_attn_implementation(IMPLEMENTATION)
        fuse(model)
        softcap = getattr(model.config, "final_logit_softcapping", None)
        self.output_layer = OutputLayer(model.get_output_embeddings().weight, softcap)

    def prepare(self, rollouts: Sequence[Rollout], prefix_length: int = 0) -> Inputs:
        """Returns the packed inputs. They leave out a shared prefix of `prefix_length` tokens."""
        layout = lay_out(rollouts, prefix_length)
        attend = PackedAttention(layout.spans, self.model.device)
        arguments = {"positions": self.tensor([layout.positions]), "attend": attend}
        rows = self.tensor(layout.predicting_rows)
        return Inputs(self.tensor([layout.token_ids]), rows, self._targets(rollouts), arguments)

    def trunk(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Returns the last hidden states, [batch, positions, hidden size]. Every layer's attention calls `attend`."""
        return self.model.base_model(input_ids=token_ids, position_ids=positions, use_cache=False, attend=attend)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns fp32 logits over the whole vocabulary. The sampler calls it on a few rows of hidden states."""
        return capped_logits(self.model.get_output_embeddings()(hidden), self.output_layer.softcap)

    def forward(self, inputs: Inputs, temperature: float) -> Tensor:
        hidden = self.trunk(inputs.token_ids, **inputs.model_arguments)[0]
        return self.output_layer(hidden.index_select(0, inputs.predicting_rows), inputs.targets, temperature)


class PlainScorer(_Scorer):
    """The plain path: right-padded rows go through the model's own `forward`. It works for any causal model."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.can_trim_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def prepare(self, rollouts: Sequence[Rollout]) -> Inputs:
        """Returns inputs with one row for each rollout."""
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
            for offset in rollout.episode.only_drawn(range(len(rollout.episode.token_ids)))
        ]
        has_undrawn_tokens = len(predicting_rows) < sum(len(rollout.episode.token_ids) for rollout in rollouts)
        return Inputs(token_ids, self.tensor(predicting_rows), self._targets(rollouts), arguments, has_undrawn_tokens)

    def logits(self, inputs: Inputs, model: Callable[..., Any]) -> Tensor:
        """Returns [drawn tokens, vocabulary]. `model` is the scorer's model, or a function that calls it."""
        rows = inputs.predicting_rows

        def keep_predicting_rows(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            return arguments[0].flatten(0, 1).index_select(0, rows)[None]

        # `logits_to_keep` takes the same columns from every row, so it cannot skip each episode's own tool results.
        layer = self.model.get_output_embeddings()
        with layer.register_forward_pre_hook(keep_predicting_rows) if inputs.has_undrawn_tokens else nullcontext():
            logits = model(input_ids=inputs.token_ids, use_cache=False, **inputs.model_arguments).logits.flatten(0, 1)
        return logits if len(logits) == len(rows) else logits.index_select(0, rows)

    def forward(self, inputs: Inputs, temperature: float) -> Tensor:
        logits = self.logits(inputs, self.model)
        chunks = zip(logits.split(_PLAIN_CHUNK_ROWS), inputs.targets.split(_PLAIN_CHUNK_ROWS), strict=True)
        return torch.cat([checkpoint(_chosen, *chunk, temperature, use_reentrant=False) for chunk in chunks])


Scorer = FastScorer | PlainScorer


def _chosen(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def twice_differentiable_scorer(model: Any) -> PlainScorer:
    """Returns a scorer for TRPO. It turns the model's fused kernels off, since they have no second derivative."""
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    return PlainScorer(model)


def obstacle_to_fast_path(model: Any) -> str | None:
    """Returns why the model cannot take the fast path, or None. It needs no weights, so the memory estimate can ask."""
    if model.config.model_type not in FAST_ARCHITECTURES:
        return f"its architecture, {model.config.model_type}, has no fast path"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its output layer has an adapter"
    return None


def choose_scorer(model: Any, ranks: Ranks) -> Scorer:
    """Returns the fast scorer if the architecture is listed and passes the start-up check, and else the plain one.

    Collective: call it on all ranks. If the check fails on one rank, all take the plain path.
    """
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' SDPA attention ignores the cap
    own_attention = model.config._attn_implementation
    obstacle = obstacle_to_fast_path(model) or next(filter(None, ranks.gather(_check_fast_path(model))), None)
    if obstacle is None:
        return FastScorer(model)
    model.set_attn_implementation(own_attention)
    unfuse(model)
    log.warning("This model takes the slower plain path: %s.", obstacle)
    return PlainScorer(model)


def _check_fast_path(model: Any) -> str | None:
    """Runs both paths on a small batch, and returns what is wrong with the fast one, or None."""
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
        with gathering_on_use(fast.output_layer):  # the caller has done this for the model's own modules
            difference = disagreement(take_reading(fast), expected, model.dtype)
    except (RuntimeError, TypeError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        return f"the fast path failed its start-up check ({briefly(error)})"
    return difference and f"the fast path {difference}"
