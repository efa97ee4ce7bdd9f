"""`llm-rl sampler`: the vLLM server that a recipe needs."""

import ipaddress
import json
import logging
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NoReturn

import torch

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks, default_device
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription, compute_dtype, room_for_prompt
from llm_rl.runs.origin import describe
from llm_rl.sampling.servers import contract
from llm_rl.sampling.vllm import settings as vllm_settings
from llm_rl.sampling.vllm.startup import obstacle_to_vllm

log = logging.getLogger(__name__)

_MIN_TOKEN_CHARACTERS = 16
_VLLM_DEFAULT_SHARE = 0.92
_LEAST_SHARE = 0.5
_NCCL_BYTES = 1 << 30  # a communicator's own buffers
_SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"  # always one API process, which the guard relies on


def offer_for(recipe: Recipe, model: ModelDescription, dtype: torch.dtype, max_tokens: int) -> contract.Offer:
    lora, sampling = recipe.model.lora, recipe.sampling
    transfer, dtype_name = "files" if lora else sampling.transfer, str(dtype).removeprefix("torch.")
    rank = lora.rank if lora else 0
    revision = model.revisions.get(model.base)
    return contract.Offer(model.base, revision, dtype_name, rank, transfer, max_tokens, sampling.tensor_parallel)


def become_server(recipe: Recipe, host: str, port: int, revisions: Mapping[str, str] | None = None) -> NoReturn:
    """Replaces this process, so that signals reach vLLM itself. `revisions` are the commits that a run is pinned to."""
    _check_address(host, port)
    model, ranks = describe(recipe.model.name, revisions), Ranks(default_device())
    environment = dict(os.environ)  # before the settings for an engine inside this process are added
    if obstacle := obstacle_to_vllm(recipe.model, model, ranks):
        raise InputError(f"{obstacle}.")
    vllm_settings.check_tensor_parallel(recipe, model)
    dtype = compute_dtype(recipe.model, ranks.device)
    offer = offer_for(recipe, model, dtype, room_for_prompt(recipe, model) + recipe.sampling.max_new_tokens)
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment = defaults | environment | {
        contract.OFFER_VARIABLE: json.dumps(asdict(offer)),
        "VLLM_SERVER_DEV_MODE": "1",  # opens the routes that change weights
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_API_KEY": "",  # the guard asks for the token
        "VLLM_HOST_IP": "127.0.0.1",  # for its workers' own sockets
        "GLOO_SOCKET_IFNAME": "lo",
    }  # fmt: skip
    arguments = _server_arguments(recipe, model, ranks, offer) | {"host": host, "port": port}
    flags = [_flag(key.replace("_", "-"), value) for key, value in arguments.items()]
    log.info("Starting vLLM for %s on %s, port %d.", model.base, host, port)
    # -P keeps a folder named vllm in the working directory from hiding the library.
    os.execve(sys.executable, [sys.executable, "-P", "-m", _SERVER_MODULE, *flags], environment)


def _flag(name: str, value: Any) -> str:
    return f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name}={value}"


def _server_arguments(recipe: Recipe, model: ModelDescription, ranks: Ranks, offer: contract.Offer) -> dict[str, Any]:
    dtype = getattr(torch, offer.dtype)
    arguments = vllm_settings.engine_arguments(recipe, model, dtype, offer.max_tokens) | {
        "served_model_name": contract.MODEL_NAME,
        "middleware": "llm_rl.sampling.servers.middleware.Guard",
        "scheduling_policy": "priority",
        "disable_uvicorn_access_log": True,
    }
    if recipe.model.lora:  # a request keeps the adapter that it started with
        arguments["max_loras"] = recipe.sampling.max_staleness + 1
    if offer.transfer == "nccl":
        arguments["weight_transfer_config"] = json.dumps({"backend": "nccl"})
    if ranks.device.type == "cpu":
        return arguments | vllm_settings.cpu_arguments(recipe, model, ranks, offer.max_tokens)
    from vllm import EngineArgs

    return arguments | vllm_settings.gpu_arguments(gpu_share(offer, model, ranks.memory_bytes), EngineArgs)


def gpu_share(offer: contract.Offer, model: ModelDescription, memory_bytes: int) -> float:
    """All of a server's GPU but the room to receive new weights, which vLLM does not count when it sizes its cache."""
    headroom = 0
    if not offer.lora_rank:
        # A tensor arrives whole, may wait for the rest of its layer, and is then copied into a new one.
        largest = max(parameter.numel() for parameter in model.skeleton().parameters())
        headroom = 3 * largest * getattr(torch, offer.dtype).itemsize + _NCCL_BYTES * (offer.transfer == "nccl")
    return round(max(_VLLM_DEFAULT_SHARE - headroom / memory_bytes, _LEAST_SHARE), 2)


def _check_address(host: str, port: int) -> None:
    try:
        family, *_ = (found := socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
        is_loopback = all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
        if not is_loopback and len(os.environ.get(contract.TOKEN_VARIABLE, "")) < _MIN_TOKEN_CHARACTERS:
            raise InputError(
                f"Whoever reaches {host} could replace the server's weights. Set {contract.TOKEN_VARIABLE} to a secret "
                f"of {_MIN_TOKEN_CHARACTERS} or more characters, here and for the trainer, or leave out --host."
            )
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(f"Cannot listen on '{host}', port {port}: {error}. Change --host or --port.") from None
