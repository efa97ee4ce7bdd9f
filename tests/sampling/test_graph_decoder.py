"""The embedded sampler's decoder for GPUs."""

import pytest
import torch

from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.scorers import FAST_ARCHITECTURES, FastScorer, choose_scorer
from llm_rl.records import Prompt
from llm_rl.sampling.embedded.sampler import EmbeddedSampler
from llm_rl.sampling.protocol import Request
from llm_rl.sampling.stopping import StopRule
from tests import tiny
from tests.sampling.gaps import token_gaps

CUDA = Ranks(torch.device("cuda"))
PROMPTS = [[0, 7, 8, 9, 10, 11, 12], [0], [4 + index % 40 for index in range(300)]]


def sampler_for(scorer, end_ids):
    return EmbeddedSampler(scorer, StopRule(frozenset(end_ids), tiny.make_tokenizer()), cache_bytes=1 << 30)


def sample(scorer, stop_ids=(tiny.EOS, tiny.END_OF_TURN)):
    requests = [Request(Prompt("", prompt), 30, 40, 2.0, seed=100 * i) for i, prompt in enumerate(PROMPTS)]
    return sampler_for(scorer, stop_ids).sample(requests)


def gaps(groups, naive):
    return token_gaps(groups, lambda rollouts: torch.cat(tiny.naive_logprobs(naive, rollouts, 2.0)))


def scorer_for(architecture, dtype=torch.float32, **config):
    scorer = choose_scorer(tiny.make_model(architecture, **config).to(CUDA.device, dtype), CUDA)
    assert isinstance(scorer, FastScorer)
    return scorer


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", sorted(FAST_ARCHITECTURES))
def test_sampled_logprobs_are_those_of_a_padded_batch(architecture):
    groups = sample(scorer_for(architecture))
    assert len({len(c.token_ids) for group in groups for c in group.episodes}) > 10  # rows were dropped on the way
    assert gaps(groups, tiny.make_model(architecture).cuda()).max() < 1e-3


@pytest.mark.cuda
@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 120, "num_attention_heads": 6, "head_dim": 20},
        {"head_dim": 256},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ],
    ids=["odd heads", "wide heads", "dynamic rotary"],
)
def test_unusual_models(config):
    assert gaps(sample(scorer_for("llama", **config)), tiny.make_model("llama", **config).cuda()).max() < 1e-3


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe"])
def test_bf16_stays_near_fp32(architecture):
    assert gaps(sample(scorer_for(architecture, torch.bfloat16)), tiny.make_model(architecture).cuda()).mean() < 0.03


@pytest.mark.cuda
def test_python_runs_the_model_only_to_capture_and_no_memory_is_kept():
    scorer, calls = scorer_for("llama"), []
    sample(scorer)
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
    before = torch.cuda.memory_allocated()
    sample(scorer, stop_ids=())
    assert len(calls) == 3  # the prompts, the first step, and its capture
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_sample_small_enough_for_the_interpreter(architecture):
    """tests/policy/test_kernels_on_a_cpu.py runs this through the GPU's decoder."""
    scorer = choose_scorer(tiny.make_model(architecture), tiny.CPU)
    requests = [Request(Prompt("", prompt[:140]), 2, 4 + i, 2.0, seed=i) for i, prompt in enumerate(PROMPTS)]
    groups = sampler_for(scorer, end_ids=()).sample(requests)
    assert gaps(groups, tiny.make_model(architecture)).max() < 1e-4
