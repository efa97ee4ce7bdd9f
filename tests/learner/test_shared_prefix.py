from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.scorers import FAST_ARCHITECTURES
from llm_rl.policy.shared_prefix import prefix_worth_sharing
from llm_rl.records import Episode, Rollout
from tests import tiny

BUDGET = "memory.micro_batch_tokens=70"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def count_tokens(learner):
    """Returns a list that records the number of tokens in each pass through the policy."""
    counts = []
    embedding = learner.policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, output: counts.append(inputs[0].numel()))
    return counts


def errors_against_naive(folder, *overrides, device="cpu", prefix=20):
    naive = tiny.load_naive(folder)
    rollouts = tiny.make_rollouts(naive, prefix=prefix)
    learner = tiny.learner_for(folder, BUDGET, *overrides, ranks=Ranks(torch.device(device)))
    counts = count_tokens(learner)
    report = learner.update(rollouts, lr=1e-3)
    assert counts[0] == counts[-1] == prefix
    assert report.kl == 0
    return report.sampler_gap, tiny.relative_error(tiny.applied_gradient(learner), tiny.naive_gradient(naive, rollouts))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", sorted(FAST_ARCHITECTURES))
def test_logprobs_and_gradients_are_those_of_a_padded_batch(model_folder, architecture, device):
    assert max(errors_against_naive(model_folder(architecture), device=device)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_bf16_stays_near_fp32(model_folder, architecture, device):
    """On a GPU, this is the flash-attention route."""
    assert max(errors_against_naive(model_folder(architecture), "model.dtype=bfloat16", device=device)) < 0.06


def test_completions_longer_than_their_prompts_in_the_fused_kernel(llama, monkeypatch):
    monkeypatch.setattr("llm_rl.policy.ops.attention.MAX_KEYS", 0)
    assert max(errors_against_naive(llama, prefix=10)) < 1e-4


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("lora", ["null", "{rank: 4}", "{rank: 4, targets: [q_proj]}"])
@pytest.mark.parametrize("method", ["loss: {type: adaptive_kl}", "advantage: {type: gae}"])
@pytest.mark.slow
def test_no_pass_sees_a_prefix_computed_with_other_weights(llama, monkeypatch, method, lora, recompute):
    """The reference, each mini-batch and each epoch have weights of their own."""
    algorithm = f"algorithm={{{method}, kl: {{coef: 0.5}}, epochs: 2, minibatches: 2}}"
    rollouts = [replace(r, reward=r.advantages[0]) for r in tiny.make_rollouts(tiny.load_naive(llama), prefix=40)]

    def train():
        learner = tiny.learner_for(llama, BUDGET, algorithm, f"model.lora={lora}")
        if recompute:
            learner.policy.recompute_activations()
        counts = count_tokens(learner)
        reports = [learner.update(rollouts, lr=1e-3, probe=probe).as_row() for probe in ((), rollouts[4:])]
        return sum(counts), reports[-1], tiny.snapshot(learner, "exp_avg")

    tokens, report, moments = train()
    monkeypatch.setattr("llm_rl.learner.micro_batches.prefix_worth_sharing", lambda *_: ())
    plain_tokens, plain_report, plain_moments = train()
    assert tokens < plain_tokens
    assert report == pytest.approx(plain_report, rel=5e-3)
    assert tiny.relative_error(moments, plain_moments) < 5e-3


def test_further_prompts_add_only_their_own_tokens(llama):
    def tokens(prompts):
        learner = tiny.learner_for(llama, BUDGET)
        counts = count_tokens(learner)
        learner.update(tiny.make_rollouts(shape=[(5, (8, 8))] * prompts, prefix=40), lr=0)
        return sum(counts)

    assert [tokens(prompts) for prompts in (4, 40)] == [2 * 40 + prompts * (5 + 7 + 7) for prompts in (4, 40)]


def rollouts_for(prompts):
    return [Rollout(tuple(prompt), Episode([1], [0.0], "end_token"), [0.0]) for prompt in prompts]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=2, max_size=3))
def test_the_prefix_is_the_longest_start_that_leaves_each_prompt_a_token(prompts):
    prefix = prefix_worth_sharing(rollouts_for(prompts), [[[index] for index in range(len(prompts))]], budget=1)
    starts = [prompts[0][:length] for length in range(min(map(len, prompts)))]
    assert list(prefix) == [start for start in starts if all(prompt[: len(start)] == start for prompt in prompts)][-1]


@pytest.mark.parametrize(
    ("length", "copies", "ranks", "is_shared"),
    [(25, 8, 1, False), (2000, 1, 1, False), (100, 8, 1, True), (100, 8, 2, False), (700, 8, 2, True)],
)
def test_a_prefix_that_saves_little_stays_in_its_prompts(length, copies, ranks, is_shared):
    rollouts = rollouts_for([[0] * length + [index] for index in range(copies * ranks)])
    plan = [[list(range(rank, len(rollouts), ranks))] for rank in range(ranks)]
    assert bool(prefix_worth_sharing(rollouts, plan, budget=2048)) == is_shared


def test_a_model_whose_rotation_follows_the_length_shares_no_prefix(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 21}
    folder = tiny.save_model(tmp_path, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors})
    rollouts = tiny.make_rollouts(tiny.load_naive(folder), prefix=20)
    assert tiny.learner_for(folder, BUDGET).update(rollouts, lr=0).sampler_gap < 1e-4


def test_checkpointed_layers_keep_nothing_through_the_backward_pass_of_the_prefix(llama):
    learner, inputs, alive = tiny.learner_for(llama, BUDGET), [], []
    learner.policy.recompute_activations()
    first, last = learner.policy.model.model.layers
    last.self_attn.k_proj.register_forward_pre_hook(
        lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage()))
    )
    first.self_attn.k_proj.weight.register_hook(lambda _: alive.append(not inputs[-1].expired()))
    learner.update(tiny.make_rollouts(prefix=20), lr=0)
    assert len(alive) > 2
    assert not any(alive)
