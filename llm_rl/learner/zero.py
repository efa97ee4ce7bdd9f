"""The sharded engine: DeepSpeed ZeRO, configured by `accelerate launch` and driven directly."""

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
    def __init__(self, policy: Policy, config: OptimizerConfig, ranks: Ranks) -> None:
        parameters = list(policy.trained_parameters().values())
        if ranks.sharding.stage == 3 and policy.adapter:
            # DeepSpeed collects a layer's gradients when its input gets one, and otherwise before they exist.
            policy.model.enable_input_require_grads()
        # Under ZeRO-3, buckets carry frozen weights too.
        communicated = policy.model.parameters() if ranks.sharding.stage == 3 else parameters
        settings = ranks.sharding.deepspeed_config(policy.model.dtype, ranks.device, count_elements(communicated))
        self.optimizer: torch.optim.Optimizer = adamw(parameters, config)
        settings["gradient_clipping"] = config.max_grad_norm or 0.0
        self._engine = start_engine(policy.module, settings, self.optimizer)
        self.module: nn.Module = self._engine
        self._ranks, self._fragments = ranks, joined_deepspeed().utils

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, and the loss already has its global denominator.
        self._engine.backward(loss * self._ranks.size, scale_wrt_gas=False)

    def step(self) -> float:
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def finish_passes(self) -> None:
        # After a forward pass alone, weights are still on their way for a backward one, and cannot be gathered.
        if self._ranks.sharding.stage == 3:
            self._engine.optimizer.empty_partition_cache()

    def read(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        if kind == "master":
            return self._fragments.safe_get_full_fp32_param(parameter)
        return self._fragments.safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        extent = "full"
        if is_sharded(parameter):
            # ZeRO-3's setter for whole tensors fails where the ranks do not divide their size.
            padded = F.pad(value.flatten(), (0, -value.numel() % self._ranks.size))
            extent, value = "local", padded.chunk(self._ranks.size)[self._ranks.rank]
        if kind == "master":
            getattr(self._fragments, f"safe_set_{extent}_fp32_param")(parameter, value)
        else:
            getattr(self._fragments, f"safe_set_{extent}_optimizer_state")(parameter, value, kind)
