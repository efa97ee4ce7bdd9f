"""The sharded engine: DeepSpeed ZeRO, configured by `accelerate launch` and driven directly."""

import importlib.util
import math
import os

import torch
from torch import Tensor, nn

from llm_rl.config import OptimizerConfig
from llm_rl.errors import InputError
from llm_rl.learner.engine import StateKind, adamw
from llm_rl.policy.model import Policy
from llm_rl.ranks import Ranks

_BUCKET_ELEMENTS = 50_000_000


def wants_deepspeed(ranks: Ranks) -> bool:
    """Whether the launch calls for DeepSpeed. A launch that cannot be honoured is refused."""
    env = os.environ
    asked = env.get("ACCELERATE_USE_DEEPSPEED") == "true"
    unsupported = {
        "FSDP": env.get("ACCELERATE_USE_FSDP") == "true",
        "Megatron-LM": env.get("ACCELERATE_USE_MEGATRON_LM") == "true",
        "a ZeRO stage other than 2": env.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2") != "2",
        "offload": any(
            env.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what}_DEVICE", "none") != "none" for what in ("OPTIMIZER", "PARAM")
        ),
        "a DeepSpeed config file": env.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") != "none",
    }
    for feature, present in unsupported.items():
        if present:
            raise InputError(f"The launch config asks for {feature}, which llm-rl cannot use. Use launch/zero2.yaml.")
    wanted = asked or ranks.size > 1
    if wanted and importlib.util.find_spec("deepspeed") is None:
        raise InputError("Training on several ranks needs DeepSpeed. Install llm-rl with its deepspeed extra.")
    return wanted


class ZeroEngine:
    def __init__(self, policy: Policy, config: OptimizerConfig, ranks: Ranks) -> None:
        import deepspeed

        # On a CPU, DeepSpeed would first compile a shared-memory collective that only its inference code calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend())
        parameters = list(policy.trained_parameters().values())
        bucket = min(_BUCKET_ELEMENTS, sum(parameter.numel() for parameter in parameters))
        self.optimizer: torch.optim.Optimizer = adamw(parameters, config)
        self._engine, *_ = deepspeed.initialize(
            model=policy.scorer,
            optimizer=self.optimizer,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "managed_gradient_accumulation": False,
                "gradient_clipping": config.max_grad_norm or 0.0,
                "bf16": {"enabled": policy.model.dtype == torch.bfloat16, "check_grad_overflow": True},
                "data_types": {"grad_accum_dtype": "fp32"},
                "communication_data_type": "fp32",
                "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
            },
        )
        self.module: nn.Module = self._engine
        self._world_size = ranks.size
        self._fragments = deepspeed.utils

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, and the loss already has its global denominator.
        self._engine.backward(loss * self._world_size, scale_wrt_gas=False)

    def step(self) -> float:
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def read(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        if kind == "master":
            return self._fragments.safe_get_full_fp32_param(parameter)
        return self._fragments.safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        if kind == "master":
            self._fragments.safe_set_full_fp32_param(parameter, value)
            parameter.data.copy_(value)
        else:
            self._fragments.safe_set_full_optimizer_state(parameter, value, kind)
