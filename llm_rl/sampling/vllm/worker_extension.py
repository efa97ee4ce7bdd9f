"""Code that runs inside a vLLM worker, in the trainer's process or a server's, to load weights and verify the load.

vLLM only warns about a weight that it did not get, and it accepts an adapter whose names match none of its layers.
Its public weight transfer cannot replace this module: in release 0.32, that needs GPUs and has no in-process route.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from llm_rl.errors import TrainingError, briefly
from llm_rl.policy.tensor_files import NamedTensors, tensor_files

WAY_OUT = "sampling.backend=embedded runs without vLLM."


class WorkerExtension:
    """vLLM adds these methods to its workers, for `collective_rpc` to call. Their answers are plain data."""

    get_model: Any
    reload_weights: Any

    def llm_rl_has_output_layer(self) -> dict[str, bool]:
        """Returns whether vLLM keeps its own output layer. A tied one must be sent if so, and must not be otherwise."""
        return {"has": hasattr(self.get_model(), "lm_head")}

    def llm_rl_load(self, weights: NamedTensors) -> str | None:
        """Loads the weights. Returns what went wrong, or None if the whole model now has them."""
        wants_output_layer = self.llm_rl_has_output_layer()["has"]
        # vLLM may hold on to a tensor until the rest of its layer has come.
        pending = ((name, tensor.clone()) for name, tensor in weights if wants_output_layer or name != "lm_head.weight")
        with _loader_warnings() as warnings:
            try:
                self.reload_weights(weights_iterator=pending)
            except (ValueError, KeyError, AssertionError) as error:
                return f"vLLM refused a weight ({briefly(error)})"
        missed = [record.getMessage() for record in warnings if "were not loaded" in record.getMessage()]
        missed += [f"{name} was not read" for name, _ in pending]
        return f"vLLM did not take all weights ({missed[-1][:200]})" if missed else None

    def llm_rl_load_files(self, folder: str) -> str | None:
        """As `llm_rl_load`, from the safetensors files in `folder`."""
        if not (files := tensor_files(Path(folder), "model")):
            return f"The server cannot see {folder}: it must share run.dir with the trainer"
        return self.llm_rl_load(pair for file in files for pair in load_file(file).items())

    def llm_rl_adapter_entries(self) -> dict[str, int]:
        """Returns how many non-zero values the LoRA matrices "A" and "B" have, in the adapter slot with the most."""
        entries = {}
        for matrix in ("A", "B"):
            stacks = [getattr(module, f"lora_{matrix.lower()}_stacked", ()) for module in self.get_model().modules()]
            tensors = [tensor for stack in stacks for tensor in ([stack] if isinstance(stack, Tensor) else stack)]
            by_slot = [tensor.flatten(1).count_nonzero(dim=1) for tensor in tensors]
            entries[matrix] = int(sum(by_slot[1:], by_slot[0]).max()) if by_slot else 0
        return entries


def check_loaded(problems: Sequence[str | None]) -> None:
    """Takes each worker's answer to `llm_rl_load`, and raises `TrainingError` if any reports a problem."""
    for problem in filter(None, problems):
        raise TrainingError(f"{problem}. {WAY_OUT}")


def check_adapter(weights: Sequence[tuple[str, Tensor]], entries: Sequence[dict[str, int]]) -> None:
    """Takes each worker's `llm_rl_adapter_entries`, and raises `TrainingError` if part of the adapter is missing."""
    for matrix in ("A", "B"):
        sent = sum(int(tensor.count_nonzero()) for name, tensor in weights if f".lora_{matrix}." in name)
        if (held := sum(worker[matrix] for worker in entries)) < sent:
            raise TrainingError(
                f"vLLM applied {held} of the adapter's {sent} values. Choose other model.lora.targets. {WAY_OUT}"
            )


@contextmanager
def _loader_warnings() -> Iterator[list[logging.LogRecord]]:
    """Yields a list that collects the warnings of vLLM's weight loaders."""
    loggers = [logging.getLogger(name) for name in ("vllm.model_executor.model_loader", "vllm.v1.worker")]
    handler = BufferingHandler(capacity=1 << 20)
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield handler.buffer
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
