"""A pytest plugin that prepares each process that runs tests. pyproject.toml loads it before any conftest.py."""

import gc
import importlib
import os
import shutil
import sys

import pytest

from tests import forking

_HAS_GPU = bool(shutil.which("nvidia-smi"))
_SHARED_IMPORTS = ("tests.tiny", "llm_rl.training.starting", "transformers.models.llama.modeling_llama")


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start every program afresh, without the fork server")


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before pytest captures output and warnings, which forks would inherit
def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace
    has_workers = getattr(options, "numprocesses", None) and not options.usepdb
    only_hands_out_tests = has_workers and "PYTEST_XDIST_WORKER" not in os.environ
    if not (only_hands_out_tests or options.help or options.version):
        if not _HAS_GPU:
            # Even in eager mode, vLLM compiles three small functions of its own, which takes a minute on a CPU.
            os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
            gc.callbacks.append(_freeze_again)
        # Imports make a million objects that live for ever. Collecting garbage among them is only a loss of time.
        gc.disable()
        for name in _SHARED_IMPORTS:
            importlib.import_module(name)
        gc.freeze()
        gc.enable()
        if sys.platform == "linux" and not (_HAS_GPU or options.no_forks):  # CUDA does not survive a fork
            forking.start_server()
        early_config.pluginmanager.import_plugin("tests.fixtures")
    return (yield)


def _freeze_again(phase, details):
    """vLLM unfreezes everything when an engine stops. The next engine's start would then spend seconds collecting."""
    if phase == "stop" and details["generation"] == 2 and not gc.get_freeze_count():
        gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return 1 if _HAS_GPU else None  # a test may need all of the GPU's memory


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.callbacks[:] = [callback for callback in gc.callbacks if callback is not _freeze_again]
    gc.unfreeze()  # or Triton reports its objects as leaked
