import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_rl.algorithms.kl import kl_estimate, kl_penalty
from llm_rl.algorithms.loss import LossInputs, token_objective
from llm_rl.algorithms.surrogates import surrogate
from llm_rl.config.schema import (
    AdaptiveKlLoss,
    AlgorithmConfig,
    CispoLoss,
    ClipLoss,
    GspoLoss,
    PlainClipLoss,
    SpoLoss,
    TvLoss,
)

LOSSES = [ClipLoss(), ClipLoss(dual_clip=None), SpoLoss(), SpoLoss(cap=None)]
LOSSES += [PlainClipLoss(), CispoLoss(), GspoLoss(), AdaptiveKlLoss(), TvLoss()]
ratios = st.floats(0.01, 50)
nonzero = st.floats(0.01, 5) | st.floats(-5, -0.01)


def inputs_of(logprobs, old, sampler, advantages, lengths, reference=None):
    return LossInputs(
        logprobs=logprobs,
        old_logprobs=old,
        sampler_logprobs=sampler,
        reference_logprobs=reference,
        advantages=advantages,
        weights=torch.ones_like(old),
        lengths=lengths,
    )


def value_and_slope(config, ratio, advantage):
    log_ratio = torch.tensor(math.log(ratio), dtype=torch.float64, requires_grad=True)
    value = surrogate(log_ratio, torch.tensor(advantage, dtype=torch.float64), config)
    return value.item(), torch.autograd.grad(value, log_ratio)[0].item()


@given(ratios, nonzero)
def test_clip_is_the_textbook_formula_with_a_floor(ratio, advantage):
    expected = min(ratio * advantage, min(max(ratio, 0.8), 1.28) * advantage)
    floored = max(expected, 3 * advantage) if advantage < 0 else expected
    assert value_and_slope(ClipLoss(epsilon_high=0.28), ratio, advantage)[0] == pytest.approx(floored)
    assert value_and_slope(ClipLoss(epsilon_high=0.28, dual_clip=None), ratio, advantage)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "slope"),
    [(1.3, 1, 0), (0.7, -1, 0), (0.7, 1, 0.7), (1.3, -1, -1.3), (3.5, -1, 0), (1, 1, 1)],
)
def test_clip_has_no_gradient_past_the_band_in_the_advantages_direction(ratio, advantage, slope):
    assert value_and_slope(ClipLoss(), ratio, advantage)[1] == pytest.approx(slope)


@pytest.mark.parametrize("config", [SpoLoss(), SpoLoss(cap=None)])
@given(ratio=ratios, advantage=nonzero)
def test_spo_always_points_at_its_maximum(config, ratio, advantage):
    best = 1 + math.copysign(0.2, advantage)
    value, slope = value_and_slope(config, ratio, advantage)
    assert value <= value_and_slope(config, best, advantage)[0] + 1e-12
    assert abs(ratio - best) < 1e-9 or slope * (best - ratio) > 0
    if ratio <= (config.cap or math.inf):
        assert value == pytest.approx(ratio * advantage - abs(advantage) * (ratio - 1) ** 2 / 0.4)


@given(st.floats(2.001, 1e9), nonzero)
def test_spo_continues_linearly_in_the_log_ratio_above_the_cap(ratio, advantage):
    at_cap, slope = value_and_slope(SpoLoss(cap=None), 2, advantage)
    expected = (at_cap + slope * math.log(ratio / 2), slope)
    assert value_and_slope(SpoLoss(), ratio, advantage) == pytest.approx(expected)


@pytest.mark.parametrize("loss", LOSSES)
def test_extreme_log_ratios_give_finite_gradients(loss):
    extremes = torch.tensor([0.0, -200.0])
    policy, old, sampler, reference, advantages = torch.cartesian_prod(*[extremes] * 4, torch.tensor([-2.0, 0, 2])).T
    policy = policy.clone().requires_grad_()
    config, lengths = AlgorithmConfig(loss=loss, entropy_bonus=0.1), torch.full((24,), 2)
    objective = token_objective(inputs_of(policy, old, sampler, advantages, lengths, reference), config)
    assert torch.autograd.grad(objective.sum(), policy)[0].square().sum().isfinite()
    assert kl_estimate(policy, old, reference).isfinite().all()


@given(st.integers(0, 10_000))
def test_the_kl_penalty_has_the_enumerated_gradient_and_the_estimate_its_value(seed):
    noise = torch.rand(3, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    logits = (4 * noise[0]).requires_grad_()
    policy, old, reference = (x.log_softmax(0) for x in (logits, logits.detach() + noise[1], 4 * noise[2]))
    exact = (policy.exp() * (policy - reference)).sum()
    sampled = (old.exp() * kl_penalty(policy, old, reference)).sum()
    gradients = [torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (sampled, exact)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close((old.exp() * kl_estimate(policy, old, reference)).sum(), exact.detach())


@pytest.mark.parametrize(("old_over_sampler", "weight"), [(0.5, 0.5), (1.5, 1.5), (9, 2)])
def test_the_samplers_difference_is_a_capped_weight_and_not_a_ratio(old_over_sampler, weight):
    policy = torch.tensor([-3.0], requires_grad=True)
    old = policy.detach()
    sampler, ones = old - math.log(old_over_sampler), torch.ones(1)
    objective = token_objective(inputs_of(policy, old, sampler, ones, ones.long()), AlgorithmConfig())
    assert torch.autograd.grad(objective, policy)[0].item() == pytest.approx(weight)


@given(ratios, nonzero)
def test_the_other_surrogates_are_their_formulas(ratio, advantage):
    clipped, plain = min(max(ratio, 0.8), 1.2), ratio * advantage
    expected = {
        PlainClipLoss(): clipped * advantage,
        AdaptiveKlLoss(coef=3): plain - 3 * (ratio - 1 - math.log(ratio)),
        TvLoss(coef=3): plain - 3 * abs(ratio - 1) / 2,
    }
    assert {loss: value_and_slope(loss, ratio, advantage)[0] for loss in expected} == pytest.approx(expected, abs=1e-9)
    assert value_and_slope(CispoLoss(), ratio, advantage)[1] == pytest.approx(clipped * advantage)


@pytest.mark.parametrize("loss", [AdaptiveKlLoss(), TvLoss()])
def test_a_penalty_pulls_back_from_any_ratio(loss):
    assert value_and_slope(loss, math.exp(200), 1.0)[1] < 0 < value_and_slope(loss, 0.01, 0.0)[1]


@given(st.integers(0, 10_000))
def test_the_mean_tv_penalty_under_old_is_the_total_variation_distance(seed):
    old, new = (4 * torch.rand(2, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))).softmax(1)
    penalties = -surrogate((new / old).log(), torch.zeros(6), TvLoss())
    torch.testing.assert_close(old @ penalties, (new - old).relu().sum())


@given(st.integers(0, 10_000), st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_gspo_is_clip_on_each_completions_ratio(seed, lengths):
    generator, counts = torch.Generator().manual_seed(seed), torch.tensor(lengths)
    policy = (0.4 * torch.randn(sum(lengths), generator=generator)).requires_grad_()
    advantages, old = torch.randn(len(lengths), generator=generator), torch.zeros(sum(lengths))
    config = AlgorithmConfig(loss=GspoLoss(epsilon=0.2))
    actual = token_objective(inputs_of(policy, old, old, advantages.repeat_interleave(counts), counts), config).sum()
    means = torch.stack([part.mean() for part in policy.split(lengths)])
    expected = surrogate(means, advantages, ClipLoss()) @ counts.float()
    torch.testing.assert_close(*((value, torch.autograd.grad(value, policy)[0]) for value in (actual, expected)))
