"""The policy's weights, in the form that vLLM's transfer engine takes them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llm_rl.policy.saving import as_in_checkpoint
from llm_rl.policy.shards import whole_shape
from llm_rl.policy.tensor_files import NamedTensors


class OutgoingWeights:
    """vLLM's engine reuses one source for all transfers, and needs every name and shape before the first tensor."""

    def __init__(self, model: Any, device: torch.device, with_output_layer: bool) -> None:
        self._model = model
        self._device = device
        self._with_output_layer = with_output_layer
        self.pending: NamedTensors = ()
        """Set it to `Policy.weights()` before each transfer."""

    def source(self) -> Any:
        """Returns a vLLM `WeightSource` that yields the `pending` weights."""
        from vllm.distributed.weight_transfer import ParamMeta, WeightSource

        def metadata(_: Any) -> list[Any]:
            return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self._outline()]

        def tensors(_: Any) -> Iterator[tuple[str, Tensor]]:
            return ((name, tensor.to(self._device)) for name, tensor in self._as_served(self.pending))

        # vLLM 0.32 calls `metadata` and iterates. Later releases want a cached property and `iter_full`.
        is_property = isinstance(WeightSource.metadata, property)
        members = {
            "metadata": cached_property(metadata) if is_property else metadata,
            "__iter__": tensors,
            "iter_full": tensors,
        }
        return type("PolicySource", (WeightSource,), members)()

    def _outline(self) -> Iterator[tuple[str, Tensor]]:
        """Returns the weights as empty meta tensors, for which no shards have to be gathered."""
        return self._as_served(
            (name, torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta"))
            for name, tensor in self._model.state_dict(keep_vars=True).items()
        )

    def _as_served(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in as_in_checkpoint(self._model, weights):
            if self._with_output_layer or name != "lm_head.weight":
                yield name, tensor
