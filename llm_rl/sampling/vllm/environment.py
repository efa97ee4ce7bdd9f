"""Every environment variable that llm-rl sets for vLLM."""

import os
import warnings
from collections.abc import Mapping

# The user's own values take precedence over these.
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def prepare_environment() -> None:
    """Sets this process up to run a vLLM engine inside it. Call it before vLLM is imported."""
    os.environ.update({**_DEFAULTS, "VLLM_LOGGING_LEVEL": "ERROR", **os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    # vLLM looks at every attribute of every module, including this deprecated one.
    warnings.filterwarnings("ignore", "`torch.distributed.reduce_op` is deprecated", FutureWarning, "vllm")


def server_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for a vLLM server. Copy `inherited` before `prepare_environment` has run."""
    return {
        **_DEFAULTS,
        "VLLM_LOGGING_LEVEL": "WARNING",
        **inherited,
        "VLLM_SERVER_DEV_MODE": "1",  # opens the routes that change weights
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_MAX_STOP_STRINGS": "64",  # its default of 4 is fewer than sampling.stop allows
        "VLLM_API_KEY": "",  # our middleware checks the token instead
        "VLLM_HOST_IP": "127.0.0.1",  # this and the next keep the workers' own sockets on loopback
        "GLOO_SOCKET_IFNAME": "lo",
    }
