"""The sharded engine: DeepSpeed's ZeRO. `accelerate launch` gives its settings, and this file calls it directly."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm_rl.config.schema import OptimizerConfig
from llm_rl.distributed.ranks import Ranks
from llm_rl.distributed.sharding import joined_deepspeed
from llm_rl.learner.engine import StateKind, adamw
from llm_rl.policy.model import Policy
from llm_rl.policy.shards import count_elements, is_sharded, start_engine


class ZeroEngine:
    """An `Engine` whose optimizer state, gradients or weights are sharded over the ranks."""

    def __init__(self, policy: Policy, config: OptimizerConfig, ranks: Ranks) -> None:
        parameters = list(policy.trained_parameters().values())
        if ranks.sharding.stage == 3 and policy.adapter:
            # DeepSpeed collects a layer's gradients once the layer's input has its own. If the input needs none,
            # DeepSpeed tries to collect them before they exist.
            policy.model.enable_input_require_grads()
        # Under ZeRO-3, frozen weights are sent between ranks too, so they count toward the bucket size.
        communicated = policy.model.parameters() if ranks.sharding.stage == 3 else parameters
        settings = ranks.sharding.deepspeed_config(policy.model.dtype, ranks.device, count_elements(communicated))
        self.optimizer: torch.optim.Optimizer = adamw(parameters, config)
        settings["gradient_clipping"] = config.max_grad_norm or 0.0
        self._engine = start_engine(policy.module, settings, self.optimizer)
        self.module: nn.Module = self._engine
        self._ranks = ranks
        self._utils = joined_deepspeed().utils

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages gradients over ranks. The loss already has its global denominator, so that is undone here.
        self._engine.backward(loss * self._ranks.size, scale_wrt_gas=False)

    def step(self) -> float:
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def finish_passes(self) -> None:
        # After a forward pass, DeepSpeed prefetches weights for the backward pass. If none follows, those weights stay
        # in flight and cannot be gathered.
        if self._ranks.sharding.stage == 3:
            self._engine.optimizer.empty_partition_cache()

    def read(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        if kind == "master":
            return self._utils.safe_get_full_fp32_param(parameter)
        return self._utils.safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        extent = "full"
        if is_sharded(parameter):
            # ZeRO-3's setter for whole tensors fails if the number of ranks does not divide the tensor's size.
            padded = F.pad(value.flatten(), (0, -value.numel() % self._ranks.size))
            extent = "local"
            value = padded.chunk(self._ranks.size)[self._ranks.rank]
        if kind == "master":
            getattr(self._utils, f"safe_set_{extent}_fp32_param")(parameter, value)
        else:
            getattr(self._utils, f"safe_set_{extent}_optimizer_state")(parameter, value, kind)
