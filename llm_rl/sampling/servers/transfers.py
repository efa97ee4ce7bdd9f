"""Sending weights to servers as files in the run's folder.

Unlike vLLM's NCCL transfer, which `nccl.py` uses, this works without GPUs and for LoRA adapters.
"""

import shutil
from collections import deque
from pathlib import Path
from typing import Any, Protocol

from llm_rl.errors import TrainingError, writing_to
from llm_rl.policy.lora import write_adapter
from llm_rl.policy.saving import as_in_checkpoint
from llm_rl.policy.tensor_files import NamedTensors, write_tensors
from llm_rl.sampling.servers import contract
from llm_rl.sampling.servers.link import Link
from llm_rl.sampling.servers.pool import ServerPool
from llm_rl.sampling.vllm.worker_extension import check_adapter, check_loaded


class Transfer(Protocol):
    """A way to send weights to the servers."""

    def send(self, weights: NamedTensors, version: int) -> None:
        """Sends the weights to every claimed server. A server that goes down meanwhile loses its claim."""

    def close(self) -> None: ...


async def pause(link: Link) -> None:
    """Holds the requests in flight and clears their KV cache, so that they can go on under new weights."""
    await link.call("/pause?mode=keep&clear_cache=true")


async def resume(link: Link, version: int, name: str = contract.MODEL_NAME) -> None:
    """Lets the server sample again, from the weights of `version`, which it serves under `name`."""
    await link.call("/resume")
    if link.offer:
        link.weights = version, name


class FileTransfer:
    """Writes the full weights, which each server loads while it is paused."""

    def __init__(self, pool: ServerPool, model: Any, folder: Path) -> None:
        self._pool = pool
        self._model = model
        self._folder = folder

    def send(self, weights: NamedTensors, version: int) -> None:
        # Each version gets a new folder, because a network file system may have cached the files of an old one.
        folder = self._folder / f"{self._pool.attempt}-{version}"

        async def load(link: Link) -> None:
            await pause(link)
            check_loaded(await link.ask_workers("llm_rl_load_files", str(folder)))
            await resume(link, version)

        try:
            with writing_to(folder):
                folder.mkdir(parents=True)
                write_tensors(as_in_checkpoint(self._model, weights), folder, "model")
            self._pool.on_each(self._pool.claimed, load)
        finally:
            self.close()

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class AdapterTransfer:
    """Writes each version as a new LoRA adapter. Each has its own prefix cache, so the servers never pause."""

    def __init__(self, pool: ServerPool, settings: Any, folder: Path, max_staleness: int) -> None:
        self._pool = pool
        self._settings = settings
        self._folder = folder
        self._max_staleness = max_staleness
        self._in_use: deque[tuple[int, Path]] = deque()
        """The version and folder of each adapter that a request in flight may still use."""
        self._sent = 0

    def send(self, weights: NamedTensors, version: int) -> None:
        self._sent += 1
        weights = list(weights)
        folder = self._folder / f"{self._pool.attempt}-{self._sent}"
        with writing_to(folder):
            write_adapter(self._settings, weights, folder)
        self._in_use.append((version, folder))
        while self._in_use[0][0] < version - self._max_staleness:
            shutil.rmtree(self._in_use.popleft()[1], ignore_errors=True)

        async def load(link: Link) -> None:
            wanted = {contract.MODEL_NAME, *(folder.name for _, folder in self._in_use)}
            for model in (await link.call("/v1/models", method="GET"))["data"]:
                if model["id"] not in wanted:
                    await link.call("/v1/unload_lora_adapter", {"lora_name": model["id"]})
            try:
                await link.call("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
            except TrainingError as error:
                raise TrainingError(f"{error}\nThe server must share run.dir with the trainer.") from None
            check_adapter(weights, await link.ask_workers("llm_rl_adapter_entries"))
            await resume(link, version, folder.name)

        self._pool.on_each(self._pool.claimed, load)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
