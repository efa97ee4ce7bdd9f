"""A pytest plugin that prepares each process that runs tests. pyproject.toml loads it before any conftest.py."""

import gc
import importlib
import os
import shutil
import sys

import pytest

from tests import forking

_SHARED_IMPORTS = ("tests.tiny", "llm_rl.training.starting", "transformers.models.llama.modeling_llama")


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start every program afresh, without the fork server")


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before pytest captures output and warnings, which forks would inherit
def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace
    only_hands_out_tests = getattr(options, "numprocesses", None) and "PYTEST_XDIST_WORKER" not in os.environ
    if not (only_hands_out_tests or options.help or options.version):
        has_gpu = bool(shutil.which("nvidia-smi"))
        if not has_gpu:
            # Even in eager mode, vLLM compiles three small functions of its own, which takes a minute on a CPU.
            os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
        # Imports make a million objects that live for ever. Collecting garbage among them is only a loss of time.
        gc.disable()
        for name in _SHARED_IMPORTS:
            importlib.import_module(name)
        gc.freeze()
        gc.enable()
        if sys.platform == "linux" and not (has_gpu or options.no_forks):  # CUDA does not survive a fork
            forking.start_server()
        early_config.pluginmanager.import_plugin("tests.fixtures")
    return (yield)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked
