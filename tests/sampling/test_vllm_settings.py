"""The arguments that vLLM is started with, where only a GPU or the hub would show their effect."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from llm_rl.policy.description import describe_model
from llm_rl.sampling.vllm.settings import engine_arguments, gpu_arguments
from tests import tiny


def test_the_extensible_cache_is_off_in_any_release_that_has_it():
    with_the_option = SimpleNamespace(enable_extensible_kv_cache=None)
    assert gpu_arguments(0.5, with_the_option) == {"gpu_memory_utilization": 0.5, "enable_extensible_kv_cache": False}
    assert gpu_arguments(0.5, object) == {"gpu_memory_utilization": 0.5}


@pytest.mark.vllm
def test_the_installed_vllm_takes_the_gpu_arguments_and_the_pinned_revision(llama):
    from vllm import EngineArgs

    model = replace(describe_model(llama), revisions={llama: "a1", "an/adapter": "b2"})
    arguments = engine_arguments(tiny.recipe_for(llama), model, torch.float32, 64) | gpu_arguments(0.5, EngineArgs)
    options = EngineArgs(**arguments)
    assert (options.revision, options.gpu_memory_utilization) == ("a1", 0.5)
    assert getattr(options, "enable_extensible_kv_cache", False) is False
