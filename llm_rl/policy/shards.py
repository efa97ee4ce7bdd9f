"""Helpers for models under ZeRO-3, whose parameters are empty until they are gathered from all ranks.

They are safe to call on unsharded models too.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from llm_rl.distributed.ranks import Ranks
from llm_rl.distributed.sharding import BUCKET_ELEMENTS, joined_deepspeed
from llm_rl.policy.tensor_files import in_buckets


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether ZeRO-3 has divided the tensor among the ranks."""
    return hasattr(tensor, "ds_id")


def whole_shape(tensor: Tensor) -> torch.Size:
    """Returns the shape that the tensor has when it is gathered."""
    return getattr(tensor, "ds_shape", tensor.shape)


def count_elements(tensors: Iterable[Tensor]) -> int:
    """Returns the number of elements that the tensors have when they are gathered."""
    return sum(math.prod(whole_shape(tensor)) for tensor in tensors)


@contextmanager
def loading_sharded(ranks: Ranks, dtype: torch.dtype) -> Iterator[None]:
    """Under ZeRO-3, makes transformers shard each layer as it creates it, for models loaded inside this block."""
    if ranks.sharding.stage < 3:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    joined_deepspeed()
    # transformers holds this config only by a weak reference, so it needs a name here.
    _live = HfDeepSpeedConfig(ranks.sharding.deepspeed_config(dtype, ranks.device, BUCKET_ELEMENTS))
    try:
        yield
    finally:
        unset_hf_deepspeed_config()  # samplers and reward models must load unsharded


def gathered(tensors: Iterable[Tensor], to_change: bool = False) -> AbstractContextManager[Any]:
    """Makes the tensors whole inside a block. With `to_change`, rank 0's changes to them are kept.

    Collective: call it on all ranks.
    """
    sharded = [tensor for tensor in tensors if is_sharded(tensor)]
    if not sharded:
        return nullcontext()
    return joined_deepspeed().zero.GatheredParameters(sharded, modifier_rank=0 if to_change else None)


def stream_whole(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields whole tensors, gathering one bucket at a time. Collective: iterate to the end on all ranks."""
    for bucket in in_buckets(tensors, BUCKET_ELEMENTS, lambda tensor: count_elements([tensor])):
        with gathered(bucket.values()):
            whole = [(name, tensor.detach()) for name, tensor in bucket.items()]
        yield from whole


@contextmanager
def gathering_on_use(model: nn.Module) -> Iterator[None]:
    """Gathers each module's weights while it runs, so that a sharded model works before it has a DeepSpeed engine."""
    with ExitStack() as hooks:
        for unit, parameters in _units(model):
            if any(map(is_sharded, parameters)):
                held = ExitStack()
                hooks.enter_context(unit.register_forward_pre_hook(partial(_gather_into, held, parameters)))
                hooks.enter_context(unit.register_forward_hook(lambda *_, held=held: held.close(), always_call=True))
        yield


def _gather_into(held: ExitStack, parameters: list[nn.Parameter], *_: Any) -> None:
    held.enter_context(gathered(parameters))


def _units(module: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Yields each module with the parameters to gather when it runs.

    A decoder layer is gathered as one unit, since some layers use their children's weights without calling them.
    """
    is_layer = isinstance(module, GradientCheckpointingLayer)
    yield module, list(module.parameters(recurse=is_layer))
    for child in () if is_layer else module.children():
        yield from _units(child)


def start_engine(module: nn.Module, config: dict[str, Any], optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Returns a DeepSpeed engine for `module`. Collective: call it on all ranks."""
    deepspeed = joined_deepspeed()
    if config["zero_optimization"]["stage"] == 3:
        deepspeed.utils.set_z3_leaf_modules(module, [GradientCheckpointingLayer], raise_if_not_found=False)
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def frozen_engine(module: nn.Module, ranks: Ranks, dtype: torch.dtype) -> nn.Module:
    """Returns a DeepSpeed engine for a sharded module that is never trained. Collective: call it on all ranks."""
    config = ranks.sharding.deepspeed_config(dtype, ranks.device, count_elements(module.parameters()))
    config["zero_optimization"].pop("offload_optimizer", None)
    return start_engine(module, config)
