"""Sending full weights to servers with vLLM's NCCL transfer engine. The main rank and all servers form one group."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any
from urllib.parse import urlsplit

import torch

from llm_rl.errors import TrainingError, briefly
from llm_rl.policy.tensor_files import NamedTensors
from llm_rl.sampling.servers.link import Link, ServerDown
from llm_rl.sampling.servers.nccl_weights import OutgoingWeights
from llm_rl.sampling.servers.pool import ServerPool
from llm_rl.sampling.servers.transfers import pause, resume


def rendezvous(urls: Sequence[str]) -> tuple[str, int]:
    """Returns an address of this machine that all these servers can reach, and a free port on it."""
    addresses = []
    for url in urls:
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((urlsplit(url).hostname, 1))  # sends nothing
            addresses.append(route.getsockname()[0])
    address = min(addresses, key=lambda address: ipaddress.ip_address(address).is_loopback)
    with socket.create_server((address, 0)) as free:
        return free.getsockname()


class ServerGroup:
    """Implements vLLM's `VLLMWeightSyncClient` for several servers, by sending each call to all of them at once."""

    def __init__(self, pool: ServerPool, abort: Callable[[], None]) -> None:
        """`abort` is called if a server fails while the trainer may be waiting for it in a broadcast."""
        self._pool = pool
        self._abort = abort
        self.links = pool.claimed
        # The trainer is rank 0, and each server's workers follow those of the one before.
        *offsets, self.size = accumulate((link.offer.workers if link.offer else 0 for link in self.links), initial=1)
        self.first_ranks = dict(zip(self.links, offsets, strict=True))

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        async def join(link: Link) -> None:
            await link.call("/shutdown_weight_transfer_engine")  # it may be in an earlier group
            own_info = init_info | {"rank_offset": self.first_ranks[link]}
            await link.call("/init_weight_transfer_engine", {"init_info": own_info})

        self._on_all(join)

    def start_weight_update(self) -> None:
        self._on_all(lambda link: link.call("/start_weight_update"))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        try:
            self._on_all(lambda link: link.call("/update_weights", {"update_info": update_info}))
        except BaseException:
            self._abort()
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._on_all(lambda link: link.call("/finish_weight_update", {}))

    def _on_all(self, work: Callable[[Link], Awaitable[Any]]) -> None:
        """Raises at the first failure, since the others would wait for that server."""

        async def on_all() -> None:
            await asyncio.gather(*map(work, self.links))

        self._pool.start(on_all()).result()


class NcclTransfer:
    """Broadcasts the full weights to the paused servers. It forms a new NCCL group whenever the servers change."""

    def __init__(self, pool: ServerPool, model: Any) -> None:
        self._pool = pool
        self._model = model
        self._members: list[Link] = []
        self._engine: Any = None
        self._wants_output_layer = True

    def send(self, weights: NamedTensors, version: int) -> None:
        # This also finds the servers that have gone, while the group can still be formed without them.
        self._pool.on_each(self._pool.claimed, self._prepare)
        if not (links := self._pool.claimed):
            return
        try:
            # From here on no signal may interrupt, because a server cannot abandon a transfer that has started.
            if links != self._members or not all(link.weights for link in links):  # one has left, come or restarted
                self._form_group()
            self._outgoing.pending = weights
            self._engine.send_weights()
        except Exception as error:
            self.close()
            if isinstance(error, ServerDown) or links != self._pool.claimed:
                # The others may hold a part of the new weights, so none may sample until it has all of them.
                self._pool.start_on_each(self._pool.claimed, self._give_up).result()
                return
            raise TrainingError(
                f"Cannot send the weights over NCCL: {briefly(error)}\nsampling.transfer=files does without it."
            ) from error
        self._pool.start_on_each(links, partial(resume, version=version)).result()

    def close(self) -> None:
        engine, self._engine = self._engine, None  # first, because an abort calls this from another thread
        self._members = []
        if engine:
            engine.shutdown()

    def _form_group(self) -> None:
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        self.close()
        group = ServerGroup(self._pool, abort=self.close)
        address, port = rendezvous([link.url for link in group.links])
        # Packing would take 2 GiB of buffers on each side.
        info = NCCLTrainerInitInfo(
            master_address=address, master_port=port, world_size=group.size, packed=False, rank=0
        )
        self._outgoing = OutgoingWeights(self._model, torch.device("cuda"), self._wants_output_layer)
        self._engine = WeightTransferTrainerFactory.trainer_init(info, client=group, source=self._outgoing.source())
        self._members = group.links

    async def _prepare(self, link: Link) -> None:
        self._wants_output_layer = (await link.ask_workers("llm_rl_has_output_layer"))[0]["has"]
        await pause(link)

    @staticmethod
    async def _give_up(link: Link) -> None:
        link.give_up("another server failed during a transfer")
