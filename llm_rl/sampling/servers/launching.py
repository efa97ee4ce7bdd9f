"""Starting the vLLM server that a recipe needs, for `llm-rl sampler`."""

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
from llm_rl.sampling.vllm.environment import server_environment
from llm_rl.sampling.vllm.startup import obstacle_to_vllm

log = logging.getLogger(__name__)

_MIN_TOKEN_CHARACTERS = 16
_VLLM_DEFAULT_SHARE = 0.92
_LEAST_SHARE = 0.5
_NCCL_BYTES = 1 << 30  # a communicator's own buffers
# This entry point always starts one API process. The middleware relies on that, since it keeps the claim in memory.
_SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"


def offer_for(recipe: Recipe, model: ModelDescription, dtype: torch.dtype, max_tokens: int) -> contract.Offer:
    """Returns the settings that a server for this recipe has."""
    lora = recipe.model.lora
    return contract.Offer(
        model=model.base,
        revision=model.revisions.get(model.base),
        dtype=str(dtype).removeprefix("torch."),
        lora_rank=lora.rank if lora else 0,
        transfer="files" if lora else recipe.sampling.transfer,
        max_tokens=max_tokens,
        workers=recipe.sampling.tensor_parallel,
        has_tokenizer=bool(recipe.sampling.stop),
    )


def become_server(recipe: Recipe, host: str, port: int, revisions: Mapping[str, str] | None = None) -> NoReturn:
    """Replaces this process with a vLLM server, so that signals reach vLLM itself.

    `revisions` has the commits that a run has pinned its hub models to.
    """
    _check_address(host, port)
    model = describe(recipe.model.name, revisions)
    ranks = Ranks(default_device())
    environment = server_environment(os.environ)  # before the next line sets variables for an in-process engine
    if obstacle := obstacle_to_vllm(recipe.model, model, ranks):
        raise InputError(f"{obstacle}.")
    vllm_settings.check_tensor_parallel(recipe, model)
    dtype = compute_dtype(recipe.model, ranks.device)
    offer = offer_for(recipe, model, dtype, room_for_prompt(recipe, model) + recipe.sampling.max_new_tokens)
    environment[contract.OFFER_VARIABLE] = json.dumps(asdict(offer))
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
        "skip_tokenizer_init": not offer.has_tokenizer,  # a tokenizer decodes every token, which takes time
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
    """Returns the share of a server's GPU that vLLM may take.

    It leaves room to receive new weights, which vLLM does not count when it sizes its KV cache.
    """
    headroom = 0
    if not offer.lora_rank:
        # A tensor arrives whole, may wait for the rest of its layer, and is then copied into a new one.
        largest = max(parameter.numel() for parameter in model.skeleton().parameters())
        headroom = 3 * largest * getattr(torch, offer.dtype).itemsize + _NCCL_BYTES * (offer.transfer == "nccl")
    return round(max(_VLLM_DEFAULT_SHARE - headroom / memory_bytes, _LEAST_SHARE), 2)


def _check_address(host: str, port: int) -> None:
    """Raises `InputError` if the address cannot be used, or if other machines could reach it without a token."""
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
