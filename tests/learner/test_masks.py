"""Tokens that the policy did not draw are context for later tokens, and nothing more."""

from dataclasses import replace

import pytest
import torch

from llm_rl.algorithms.advantages import generalised_advantages
from llm_rl.policy.scorers import FastScorer
from llm_rl.records import Episode, Group, Prompt, rollouts_of
from tests import tiny
from tests.learner import masks

PATHS = pytest.mark.parametrize("architecture", ["llama", "gpt_neox"], ids=["fast", "plain"])
BUDGETS = pytest.mark.parametrize("budget", [10_000, 40], ids=["whole", "divided"])
NO_KL = "algorithm.kl.coef=0"


def masked_rollouts(model, seed=0, **batch):
    return masks.with_random_masks(tiny.make_rollouts(model, **batch), seed)


def count_drawn(rollouts):
    return sum(masks.mask_of(rollout).sum().item() for rollout in rollouts)


def test_a_rollout_counts_computed_positions_and_trained_tokens_apart():
    episode = Episode([5, 6, 7, 8, 9], [-1.0] * 3, "end_token", mask=[True, True, False, False, True])
    (rollout,) = rollouts_of([Group(Prompt("", [3]), [episode], 0)], [[0.5]])
    assert (rollout.computed_positions, rollout.trained_tokens, rollout.advantages) == (4, 3, [0.5] * 3)


@pytest.mark.parametrize("mask", [[True], [True] * 3, [False, False]])
def test_a_mask_of_the_wrong_length_or_with_no_drawn_token_is_refused(mask):
    with pytest.raises(ValueError, match="mask"):
        Episode([5, 6], [], "end_token", mask)


@PATHS
@BUDGETS
@pytest.mark.parametrize(("aggregation", "seed"), [("token", 0), ("token", 1), ("completion", 2)])
@pytest.mark.slow
def test_the_gradient_is_the_naive_one_over_drawn_tokens(model_folder, architecture, budget, aggregation, seed):
    folder = model_folder(architecture)
    naive = tiny.load_naive(folder)
    rollouts = masked_rollouts(naive, seed)
    learner = tiny.learner_for(folder, f"memory.micro_batch_tokens={budget}", f"algorithm.aggregation={aggregation}")
    report = learner.update(rollouts, lr=1e-3)
    expected = masks.naive_gradient(naive, rollouts, aggregation)
    assert tiny.relative_error(tiny.applied_gradient(learner), expected) < 1e-4
    assert report.sampler_gap < 1e-4
    assert report.scored_tokens == count_drawn(rollouts)


def test_the_gradient_is_the_naive_one_after_a_shared_prefix(llama):
    naive = tiny.load_naive(llama)
    rollouts = masked_rollouts(naive, prefix=20)
    learner = tiny.learner_for(llama, "memory.micro_batch_tokens=70")
    widths = []
    learner.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].numel()))
    learner.update(rollouts, lr=1e-3)
    assert widths[0] == 20
    assert tiny.relative_error(tiny.applied_gradient(learner), masks.naive_gradient(naive, rollouts)) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "granite", "mamba", "gemma4"])
def test_only_drawn_tokens_reach_the_output_layer(model_folder, architecture):
    folder = model_folder(architecture)
    scorer = tiny.policy_for(tiny.recipe_for(folder, NO_KL)).scorer
    layer = scorer.output_layer if isinstance(scorer, FastScorer) else scorer.model.get_output_embeddings()
    rows = []
    layer.register_forward_hook(lambda _, given, output: rows.append(given[0].shape[:-1].numel()))
    rollouts = masked_rollouts(None)
    with torch.no_grad():
        logprobs = scorer(scorer.prepare(rollouts), 1.0)
        expected = torch.cat(masks.naive_logprobs(tiny.load_naive(folder), rollouts))
    assert rows == [count_drawn(rollouts)]
    assert tiny.relative_error(logprobs, expected) < 1e-5


@PATHS
@pytest.mark.slow
def test_the_kl_and_the_probe_cover_drawn_tokens_alone(model_folder, architecture):
    folder = model_folder(architecture)
    learner = tiny.learner_for(folder, "algorithm.kl.coef=0.5", "memory.micro_batch_tokens=40")
    tiny.shake(learner.policy, 0.01)
    model = tiny.load_naive(folder)
    model.load_state_dict(dict(learner.policy.weights()))
    rollouts = masked_rollouts(model, advantages=[0.0] * 10)
    policy = torch.cat(masks.naive_logprobs(model, rollouts))
    log_q = (torch.cat(masks.naive_logprobs(tiny.load_naive(folder), rollouts)) - policy).detach()

    report = learner.update(rollouts, lr=1e-3, probe=rollouts[2:5])
    assert report.kl == pytest.approx((log_q.expm1() - log_q).mean().item(), rel=1e-3)
    assert report.sampler_gap < 1e-4
    assert report.scored_tokens == count_drawn(rollouts[2:5])
    expected = tiny.gradient_of(-0.5 * (log_q * policy).mean(), model)
    assert tiny.relative_error(tiny.applied_gradient(learner), expected) < 1e-3


@PATHS
@BUDGETS
@pytest.mark.slow
def test_the_critic_steps_from_one_drawn_token_to_the_next(model_folder, architecture, budget):
    folder = model_folder(architecture)
    gae = "algorithm.advantage={type: gae, gamma: 0.9, lam: 0.8}"
    learner = tiny.learner_for(folder, gae, NO_KL, f"memory.micro_batch_tokens={budget}")
    model = tiny.load_naive(folder)
    model.value_head = torch.nn.Linear(128, 1)
    learner.policy.module.value_head.load_state_dict(model.value_head.state_dict())
    rollouts = [replace(rollout, reward=rollout.advantages[0]) for rollout in masked_rollouts(model)]
    terms = []
    for rollout, logprobs in zip(rollouts, masks.naive_logprobs(model, rollouts), strict=True):
        hidden = model.base_model(torch.tensor([[*rollout.prompt_ids, *rollout.episode.token_ids[:-1]]]))[0][0]
        values = model.value_head(hidden[len(rollout.prompt_ids) - 1 :])[masks.mask_of(rollout), 0]
        config = learner.recipe.algorithm.advantage
        advantages = torch.tensor(generalised_advantages(rollout.reward, values.tolist(), config))
        terms.append(0.5 * (values - values.detach() - advantages) ** 2 - advantages * logprobs)
    learner.update(rollouts, lr=1e-4)
    assert tiny.relative_error(tiny.applied_gradient(learner), tiny.gradient_of(torch.cat(terms).mean(), model)) < 1e-4


@pytest.mark.parametrize("method", ["loss: {type: gspo, epsilon: 0.01}, epochs: 2", "loss: {type: trpo}"])
def test_undrawn_tokens_at_the_start_and_end_act_as_a_longer_prompt_and_an_earlier_end(llama, method):
    whole = tiny.make_rollouts(tiny.load_naive(llama), [(4, (7, 9)), (2, (8,))])
    masked = []
    moved_into_prompt = []
    for rollout in whole:
        token_ids = rollout.episode.token_ids
        masked.append(masks.with_mask(rollout, [2 <= index < len(token_ids) - 2 for index in range(len(token_ids))]))
        episode = replace(masked[-1].episode, token_ids=token_ids[2:-2], mask=None)
        moved_into_prompt.append(replace(masked[-1], prompt_ids=(*rollout.prompt_ids, *token_ids[:2]), episode=episode))
    reports = [
        tiny.learner_for(llama, f"algorithm={{{method}}}").update(rollouts, lr=1e-4).as_row()
        for rollouts in (masked, moved_into_prompt)
    ]
    assert reports[0]["kl_old"] > 1e-4
    assert reports[0] == pytest.approx(reports[1], rel=0.01, abs=1e-5)


@PATHS
def test_a_mask_that_hides_nothing_changes_no_bit(model_folder, architecture):
    rollouts = tiny.make_rollouts()
    masked = [masks.with_mask(rollout, [True] * rollout.trained_tokens) for rollout in rollouts]
    learners = [tiny.learner_for(model_folder(architecture)) for _ in range(2)]
    assert learners[0].update(rollouts, lr=1e-3) == learners[1].update(masked, lr=1e-3)
    assert tiny.relative_error(*map(tiny.snapshot, learners)) == 0
