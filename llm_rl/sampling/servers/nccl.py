"""Getting full weights to servers over vLLM's NCCL transfer: the main rank and each server's workers form a group."""

import socket
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from llm_rl.errors import TrainingError, briefly
from llm_rl.policy.saving import as_in_checkpoint
from llm_rl.sampling.servers.fleet import Fleet
from llm_rl.sampling.servers.link import Link
from llm_rl.sampling.servers.transfers import pause, resume
from llm_rl.tensor_files import NamedTensors, in_buckets

_BUCKET_BYTES = 1 << 29


def rendezvous(url: str, workers: int) -> dict[str, Any]:
    """vLLM's `init_info`: a free port on the address by which this machine reaches the server."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((urlsplit(url).hostname, 1))  # sends nothing
        with socket.create_server((route.getsockname()[0], 0)) as free:
            address, port = free.getsockname()
    return {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": 1 + workers}


def announcement(bucket: dict[str, Tensor]) -> dict[str, Any]:
    """vLLM's `update_info`."""
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


class NcclTransfer:
    def __init__(self, fleet: Fleet, model: Any) -> None:
        self._fleet, self._model, self._wants_output_layer = fleet, model, True
        self._groups: dict[Link, Any] = {}

    def send(self, weights: NamedTensors, version: int) -> None:
        for link in self._fleet.claimed:
            if not link.weights:  # newly claimed
                self._connect(link)
        # No signal may end it from here on: a server cannot leave an update that has started.
        self._fleet.start_on_each(self._fleet.claimed, self._start).result()
        named = as_in_checkpoint(self._model, weights)
        wanted = ((n, t.cuda().contiguous()) for n, t in named if self._wants_output_layer or n != "lm_head.weight")
        for bucket in in_buckets(wanted, _BUCKET_BYTES, lambda tensor: tensor.nbytes):
            for link in self._fleet.claimed:
                self._broadcast(link, bucket)
        self._fleet.start_on_each(self._fleet.claimed, partial(self._finish, version=version)).result()

    def close(self) -> None:
        for link in list(self._groups):
            self._disconnect(link)

    def _connect(self, link: Link) -> None:
        self._disconnect(link)
        self._fleet.on_each([link], lambda link: link.call("/shutdown_weight_transfer_engine"))
        if not (offer := link.offer):
            return
        info = rendezvous(link.url, offer.workers)
        joined = self._fleet.start_on_each(
            [link], lambda it: it.call("/init_weight_transfer_engine", {"init_info": info})
        )
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init

            self._groups[link] = trainer_init(info)
        except (ImportError, RuntimeError) as error:
            if not link.offer:  # it went down meanwhile
                return
            raise TrainingError(
                f"Cannot join {link.url} over NCCL: {briefly(error)}\nsampling.transfer=files does without it."
            ) from error
        joined.result()

    def _disconnect(self, link: Link) -> None:
        if group := self._groups.pop(link, None):
            group.destroy()  # this aborts a broadcast that nobody will receive

    def _broadcast(self, link: Link, bucket: dict[str, Tensor]) -> None:
        body = {"update_info": announcement(bucket)}
        received = self._fleet.start_on_each([link], lambda link: link.call("/update_weights", body))
        for tensor in bucket.values():
            self._groups[link].broadcast(tensor, src=0, stream=torch.cuda.current_stream())
        try:
            received.result()
        except BaseException:
            self._disconnect(link)
            raise
        if not link.offer:
            self._disconnect(link)

    async def _start(self, link: Link) -> None:
        self._wants_output_layer = (await link.ask_workers("llm_rl_has_output_layer"))[0]["has"]
        await pause(link)
        await link.call("/start_weight_update")

    async def _finish(self, link: Link, version: int) -> None:
        await link.call("/finish_weight_update", {})
        await resume(link, version)
