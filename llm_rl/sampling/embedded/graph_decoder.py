"""The decoder for a GPU, where launching a step's hundreds of kernels from Python takes longer than running them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from llm_rl.policy.description import rotation_follows_length
from llm_rl.policy.ops.attention import Layer
from llm_rl.policy.scorers import FastScorer
from llm_rl.sampling.embedded.decode_attention import attend_to_cache
from llm_rl.sampling.embedded.decoders import run_prompts

# Below this many rows, a step's time goes to reading the weights, so a graph for fewer rows would be no faster.
_NARROWEST = 32


class GraphDecoder:
    """Captures a decoding step as a CUDA graph, and replays it. The graph reads the model's weights in place.

    The cache holds each prompt once, then `max_new_tokens` slots for each row, then one slot for finished rows to
    write to. Nothing in it moves when rows finish. The graph is freed with this object.
    """

    def __init__(self, scorer: FastScorer, max_new_tokens: int) -> None:
        self._scorer = scorer
        self._max_new_tokens = max_new_tokens
        self._replays = scorer.model.device.type == "cuda" and _can_be_captured(scorer.model)
        self._cache: dict[int, Tensor] = {}
        self._graph: torch.cuda.CUDAGraph | None = None

    def prefill(self, prompts: Sequence[Sequence[int]], prompt_of_row: Tensor) -> Tensor:
        tensor = self._scorer.tensor
        shared = sum(map(len, prompts))
        self._rows = len(prompt_of_row)
        idle_slot = shared + self._rows * self._max_new_tokens

        def store(key: Tensor, value: Tensor, layer: Layer) -> None:
            cache = self._cache[layer.index] = key.new_empty(2, idle_slot + 1, key.shape[1], key.shape[3])
            cache[:, :shared] = torch.cat([key, value]).transpose(1, 2)

        logits = run_prompts(self._scorer, prompts, store)
        lengths = tensor([len(prompt) for prompt in prompts])
        own_slots = tensor(range(shared, idle_slot, self._max_new_tokens))
        prompt_places = torch.stack([lengths, lengths, lengths.cumsum(0) - lengths], dim=1)
        self._places = torch.cat([prompt_places[prompt_of_row], own_slots[:, None]], dim=1)
        self._idle_place = tensor([0, 0, 0, idle_slot])
        self._tokens = torch.zeros_like(prompt_of_row)
        return logits[prompt_of_row]

    def keep(self, rows: Tensor) -> None:
        self._rows = len(rows)
        self._places[: self._rows] = self._places[rows]
        self._places[self._rows :] = self._idle_place
        if self._graph is None or max(self._rows, _NARROWEST) <= len(self._places) // 2:
            self._graph = None  # the next step captures one for the rows that are left
            self._places = self._places[: self._rows]
            self._tokens = self._tokens[: self._rows]

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens[: self._rows] = tokens
        if self._graph is not None:
            self._graph.replay()
            hidden = self._replayed
        else:
            hidden = self._hidden()  # this also compiles the kernels, which a capture could not
            if self._replays:
                self._graph = torch.cuda.CUDAGraph()
                # Other threads, such as NCCL's watchdog, may go on using the GPU.
                with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                    self._replayed: Tensor = self._hidden()
        self._places[: self._rows, 0] += 1
        return self._scorer.logits(hidden[: self._rows, 0])

    def _hidden(self) -> Tensor:
        def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            return attend_to_cache(query, key, value, self._cache[layer.index], self._places, layer)

        return self._scorer.trunk(self._tokens[:, None], self._places[:, :1], attend)


def _can_be_captured(model: Any) -> bool:
    """Returns whether a CUDA graph can hold the model's decoding step.

    A graph cannot copy values to the host, which expert routing and length-dependent rotary tables both do.
    """
    return not (any(hasattr(module, "experts") for module in model.modules()) or rotation_follows_length(model))
