"""TRPO, the critic, adaptive coefficients and users' surrogates."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functional_call, jacrev

import llm_rl
from llm_rl.algorithms import natural_gradient
from llm_rl.algorithms.adaptive import adapted
from llm_rl.algorithms.advantages import generalised_advantages
from llm_rl.config.schema import AdvantageConfig
from llm_rl.distributed.sharding import Sharding
from llm_rl.learner import trpo
from llm_rl.learner.methods import check_method
from tests import tiny
from tests.run_folders import masters, repeatable

TRPO = "algorithm.loss={type: trpo, target: 0.002}"
GAE = "algorithm.advantage={type: gae, gamma: 0.9, lam: 0.8}"
FEW = ((4, (3, 5)), (2, (4, 2)))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors.values()]).double()


def distributions(model, rollouts, weights):
    rows = []
    for rollout in rollouts:
        token_ids = torch.tensor([[*rollout.prompt_ids, *rollout.episode.token_ids[:-1]]])
        rows.append(functional_call(model, weights, (token_ids,)).logits[0, -rollout.trained_tokens :].log_softmax(1))
    return torch.cat(rows)


def exact_kl(model, rollouts, before):
    old, new = distributions(model, rollouts, before), distributions(model, rollouts, {})
    return (old.exp() * (old - new)).sum(1).mean().item()


@pytest.mark.parametrize("budget", [8, 1000])
def test_trpo_takes_the_dense_natural_gradient_step(model_folder, monkeypatch, budget):
    monkeypatch.setattr(natural_gradient, "ITERATIONS", 100)
    monkeypatch.setattr(natural_gradient, "TOLERANCE", 1e-5)
    small = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "num_hidden_layers": 1}
    folder = model_folder("llama", **small)
    model, learner = tiny.load_naive(folder), tiny.learner_for(folder, TRPO, f"memory.micro_batch_tokens={budget}")
    rollouts, before = tiny.make_rollouts(model, FEW), tiny.snapshot(learner)
    rows = jacrev(lambda weights: distributions(model, rollouts, weights).flatten())(before)
    jacobian = torch.cat([rows[name].flatten(1) for name in before], 1).double()
    chances = distributions(model, rollouts, {}).detach().exp().double()
    fisher = jacobian.T @ (chances.flatten()[:, None] * jacobian) / len(chances)
    gradient = -flat(tiny.naive_gradient(model, rollouts))
    damping = natural_gradient.DAMPING * (gradient @ fisher @ gradient) / (gradient @ gradient)
    direction = torch.linalg.solve(fisher + damping * torch.eye(len(fisher)), gradient)
    expected = direction * (2 * 0.002 / (direction @ fisher @ direction)).sqrt()

    share = learner.update(rollouts, lr=0.0).others["step_share"]
    assert share >= 0.5
    assert tiny.relative_error(flat(tiny.snapshot(learner)) - flat(before), share * expected) < 2e-3


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe", "gpt_neox"])
@pytest.mark.parametrize(("lora", "limit"), [("null", 0.01), ("{rank: 2}", 0.001), ("{rank: 2}", 0.3)])
@pytest.mark.slow
def test_trpo_gains_and_keeps_to_its_limit(model_folder, architecture, lora, limit):
    settings = f"algorithm.loss={{type: trpo, target: {limit}}}", f"model.lora={lora}"
    learner = tiny.learner_for(model_folder(architecture), *settings)
    learner.policy.recompute_activations()
    model, before = learner.policy.model, tiny.snapshot(learner)
    rollouts = tiny.make_rollouts(model, FEW)
    report = learner.update(rollouts, lr=0.0)
    assert 0 < exact_kl(model, rollouts, before) <= limit
    assert report.others["kl_moved"] == pytest.approx(exact_kl(model, rollouts, before), rel=0.01)
    ratios = zip(rollouts, tiny.naive_logprobs(model, rollouts), strict=True)
    assert sum(r.advantages[0] * (new - torch.tensor(r.episode.logprobs)).expm1().sum() for r, new in ratios) > 0


@pytest.mark.parametrize("factor", [1e6, -1, float("nan")], ids=["too far", "downhill", "not a number"])
def test_a_rejected_trpo_step_leaves_the_weights_as_they_were(llama, monkeypatch, factor):
    monkeypatch.setattr(trpo, "natural_step", lambda *given: factor * natural_gradient.natural_step(*given))
    learner = tiny.learner_for(llama, TRPO)
    before = tiny.snapshot(learner)
    assert learner.update(tiny.make_rollouts(tiny.load_naive(llama), FEW), lr=1.0).others["step_share"] == 0
    assert all(torch.equal(learner.policy.model.get_parameter(name), value) for name, value in before.items())


def test_trpo_refuses_sharding(llama):
    with pytest.raises(llm_rl.InputError, match="one process"):
        check_method(tiny.recipe_for(llama, TRPO), replace(tiny.CPU, sharding=Sharding(2)))


@given(st.floats(-2, 2), st.lists(st.floats(-2, 2), min_size=1, max_size=9), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_td_errors(reward, values, gamma, lam):
    ahead = [gamma * value for value in values[1:]] + [reward]
    errors = [after - before for after, before in zip(ahead, values, strict=True)]
    expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(values))]
    actual = generalised_advantages(reward, values, AdvantageConfig(gamma=gamma, lam=lam))
    assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox"])
def test_the_critics_update_has_the_naive_gradient(model_folder, architecture):
    folder = model_folder(architecture)
    learner = tiny.learner_for(folder, GAE, "algorithm.kl.coef=0", "memory.micro_batch_tokens=40")
    model, rewards = tiny.load_naive(folder), [1.0, 0.0, None, 0.5]
    model.value_head = torch.nn.Linear(128, 1)
    learner.policy.module.value_head.load_state_dict(model.value_head.state_dict())
    rollouts = [replace(r, reward=reward) for r, reward in zip(tiny.make_rollouts(model, FEW), rewards, strict=True)]
    tokens = sum(rollout.trained_tokens for rollout in rollouts)
    loss = 0
    for rollout, logprobs in zip(rollouts, tiny.naive_logprobs(model, rollouts), strict=True):
        hidden = model.base_model(torch.tensor([[*rollout.prompt_ids, *rollout.episode.token_ids[:-1]]]))[0]
        values = model.value_head(hidden[0, -rollout.trained_tokens :])[:, 0]
        gae = torch.tensor(generalised_advantages(rollout.reward, values.tolist(), learner.recipe.algorithm.advantage))
        loss += (0.5 * (values - values.detach() - gae) ** 2 - gae * logprobs).sum() / tokens
    learner.update(rollouts, lr=1e-4)
    assert tiny.relative_error(tiny.applied_gradient(learner), tiny.gradient_of(loss, model)) < 1e-4
    assert not any("value_head" in name for name, _ in learner.policy.weights())


def test_only_gae_builds_a_critic(llama):
    assert not any("value_head" in name for name, _ in tiny.learner_for(llama).policy.module.named_parameters())


@pytest.mark.parametrize(("moved", "factor"), [(0.016, 2), (0.0149, 1), (0.0067, 1), (0.0066, 0.5)])
def test_adaptive_kl_doubles_and_halves(llama, moved, factor):
    config = tiny.recipe_for(llama, "algorithm.loss={type: adaptive_kl, target: 0.01}").algorithm
    assert adapted(config, {"loss_coef": 4.0}, {"kl_moved": moved}) == {"loss_coef": 4.0 * factor}


def test_adaptive_kl_measures_the_movement_after_its_last_step_and_uses_the_new_coefficient(llama):
    rollouts, moved = tiny.make_rollouts(tiny.load_naive(llama)), []
    for coef in (1.0, 64.0):
        learner = tiny.learner_for(llama, "algorithm={loss: {type: adaptive_kl, target: 1e-9}, epochs: 4}")
        learner.coefficients = {"loss_coef": coef}
        moved.append(learner.update(rollouts, lr=1e-4).others["kl_moved"])
        assert learner.coefficients == {"loss_coef": 2 * coef}
    assert moved[0] > 3 * moved[1] > 0


@pytest.mark.slow
def test_an_adaptive_coefficient_holds_the_kl_near_its_target(recipe):
    settings = [
        "run={steps: 40, eval_every: 0, save_every: 0}",
        f"run.dir={recipe.run.dir}",
        "algorithm.kl.coef=0.3",
        "optimizer.lr=2e-4",
    ]
    free = llm_rl.train(recipe, settings).metrics[-10:]
    held = llm_rl.train(recipe, [*settings, "algorithm.kl.target=0.15", f"run.dir={recipe.run.dir}2"]).metrics[-10:]
    assert 0.07 < sum(row["kl"] for row in held) / 10 < 0.3 < sum(row["kl"] for row in free) / 10


@pytest.mark.parametrize(
    "method",
    [*(f"{m}, minibatches: 2" for m in (*tiny.FIRST_ORDER, "advantage: {type: gae}")), "loss: {type: trpo}"],
)
@pytest.mark.slow
def test_every_method_resumes_exactly(recipe, method):
    settings = [f"algorithm={{{method}, kl: {{target: 0.001}}, entropy_bonus: 0.01}}", "run.eval_every=0"]
    whole = llm_rl.train(recipe, [*settings, "run.steps=4", f"run.dir={recipe.run.dir}-whole"])
    llm_rl.train(recipe, [*settings, "run.steps=2"])
    resumed = llm_rl.train(recipe, [*settings, "run.steps=4"])
    assert repeatable(resumed.metrics) == repeatable(whole.metrics)
    assert tiny.relative_error(masters(resumed), masters(whole)) == 0
    assert len({row["kl_coef"] for row in whole.metrics}) > 1


@pytest.mark.parametrize(
    "body", ["def f(log_ratio): ...", "def f(r, a): return (r * a).sum()", "f = lambda r, a: a", ""]
)
def test_a_surrogate_that_breaks_the_contract_is_refused_before_weights_load(recipe, tmp_path, monkeypatch, body):
    (tmp_path / "own.py").write_text(body)
    monkeypatch.setattr("llm_rl.training.starting.load_policy", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(llm_rl.InputError, match=r"own\.py"):
        llm_rl.train(recipe, [f"algorithm.loss={{type: python, function: '{tmp_path}/own.py:f'}}"])


def test_with_one_update_a_batch_all_surrogates_have_one_gradient(llama):
    model = tiny.load_naive(llama)
    rollouts = tiny.make_rollouts(model)
    for method in tiny.FIRST_ORDER:
        learner = tiny.learner_for(llama, f"algorithm={{{method}}}")
        learner.update(rollouts, lr=1e-4)
        assert tiny.relative_error(tiny.applied_gradient(learner), tiny.naive_gradient(model, rollouts)) < 1e-4, method
