"""What an `accelerate` launch asks to have sharded or offloaded, and the DeepSpeed configuration that does it."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from llm_rl.config.recipe_files import shipped_folder
from llm_rl.errors import InputError

BUCKET_ELEMENTS = 50_000_000


@dataclass(frozen=True)
class Sharding:
    """A launch's ZeRO stage, and what it offloads to the CPU."""

    stage: int = 0
    """The ZeRO stage. 0 means plain torch, on one rank."""
    offload_optimizer: bool = False
    offload_parameters: bool = False

    @classmethod
    def from_environment(cls, env: Mapping[str, str], ranks: int) -> "Sharding":
        """Reads accelerate's variables. Several ranks default to ZeRO-2. Unsupported features raise InputError."""
        optimizer, parameters = (
            env.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what}_DEVICE", "none").lower() for what in ("OPTIMIZER", "PARAM")
        )
        stage = (
            env.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2") if env.get("ACCELERATE_USE_DEEPSPEED") == "true" else "0"
        )
        unsupported = {
            "FSDP": env.get("ACCELERATE_USE_FSDP") == "true",
            "Megatron-LM": env.get("ACCELERATE_USE_MEGATRON_LM") == "true",
            "a DeepSpeed config file": env.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") != "none",
            f"ZeRO stage {stage}": stage not in ("0", "1", "2", "3"),
            "offload to anything but the CPU": not {optimizer, parameters} <= {"none", "cpu"},
            "parameter offload below ZeRO stage 3": parameters != "none" and stage != "3",
            "optimizer offload without ZeRO": optimizer != "none" and stage == "0",
        }
        for feature, present in unsupported.items():
            if present:
                raise InputError(
                    f"The launch config asks for {feature}, which llm-rl cannot use. "
                    f"Start from {shipped_launch_config('zero2')}, or zero3.yaml or zero3-offload.yaml beside it."
                )
        return cls(int(stage) or (2 if ranks > 1 else 0), optimizer == "cpu", parameters == "cpu")

    def check_installed(self) -> None:
        """Raises InputError if this needs DeepSpeed and it is not installed."""
        if self.stage and importlib.util.find_spec("deepspeed") is None:
            raise InputError("This launch needs DeepSpeed. Install llm-rl with its deepspeed extra.")

    def __str__(self) -> str:
        offloads = self.offload_optimizer or self.offload_parameters
        return f"ZeRO-{self.stage}{' with offload' if offloads else ''}" if self.stage else "no sharding"

    def deepspeed_config(self, dtype: torch.dtype, device: torch.device, elements: int) -> dict[str, Any]:
        """Returns DeepSpeed's configuration. `elements`, the model's size, caps the size of its buffers."""
        bucket = min(BUCKET_ELEMENTS, elements + elements % 2)  # DeepSpeed takes only even sizes
        on_host = {"device": "cpu", "pin_memory": device.type == "cuda"}
        zero: dict[str, Any] = {"stage": self.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        if self.stage == 3:
            zero |= {"overlap_comm": False, "stage3_prefetch_bucket_size": bucket, "sub_group_size": 4 * bucket}
            # The defaults would keep a billion parameters gathered, which is all of a small model.
            zero |= {"stage3_max_live_parameters": 2 * bucket, "stage3_max_reuse_distance": 0}
        if self.offload_optimizer:
            zero["offload_optimizer"] = on_host
        if self.offload_parameters:
            zero["offload_param"] = on_host
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on a CPU and needs no compiler
            "zero_optimization": zero,
        }


def shipped_launch_config(name: str) -> Path:
    """Returns the full path of one of our launch configs, such as "zero3", even in an installed package."""
    return shipped_folder("launch") / f"{name}.yaml"


def joined_deepspeed() -> Any:
    """Returns the deepspeed module, initialised on the existing process group. Collective: call it on all ranks."""
    import deepspeed

    # On a CPU, DeepSpeed would first compile a shared-memory collective that only its inference code calls.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend())
    return deepspeed
