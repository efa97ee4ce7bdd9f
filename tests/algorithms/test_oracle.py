from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_rl.algorithms.advantages import group_advantages
from llm_rl.records import Episode, Prompt, Rollout, rollouts_of
from llm_rl.sampling.embedded.sampler import EmbeddedSampler
from llm_rl.sampling.protocol import Request, derive_seed
from llm_rl.sampling.stopping import StopRule
from tests import tiny
from tests.algorithms import oracle
from tests.algorithms.oracle import COMPLETIONS, HORIZON, PROMPT, REWARDS

SEEDS = st.integers(0, 10_000)
SHORT = f"sampling.max_new_tokens={HORIZON}"


@pytest.fixture(scope="module")
def folder(model_folder):
    small = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    return model_folder("llama", vocab_size=oracle.TOKENS, tie_word_embeddings=False, **small)


def bound(new, old):
    largest_variation = (new - old).abs().sum(1).max() / 2
    penalty = 2 * HORIZON * (HORIZON - 1) * oracle.advantages(old).abs().max() * largest_variation**2
    return oracle.surrogate(new, old) - penalty


@given(SEEDS)
def test_policy_iteration_never_gets_worse_and_ends_at_the_best_completion(seed):
    values = [oracle.value(policy).item() for policy in oracle.policy_iteration(oracle.random_policy(seed).softmax(1))]
    assert values == sorted(values)
    assert values[-1] == max(REWARDS.values()) == REWARDS[oracle.BEST]


@given(SEEDS)
def test_the_gain_is_the_old_advantage_under_the_new_occupancy(seed):
    old, new = (oracle.random_policy(seed + offset, 2).softmax(1) for offset in (0, 1))
    gain = oracle.occupancy(new) @ (new * oracle.advantages(old)).sum(1)
    torch.testing.assert_close(gain, oracle.value(new) - oracle.value(old))
    torch.testing.assert_close(oracle.value(new), sum(oracle.chance(new, c) * REWARDS[c] for c in COMPLETIONS))


@given(SEEDS)
def test_the_surrogate_has_the_true_gradient_at_the_old_policy(seed):
    logits = oracle.random_policy(seed).requires_grad_()
    objectives = oracle.surrogate(logits.softmax(1), logits.detach().softmax(1)), oracle.value(logits.softmax(1))
    torch.testing.assert_close(*(torch.autograd.grad(objective, logits)[0] for objective in objectives))


@given(SEEDS, st.sampled_from([0.001, 0.03, 0.3, 3]))
def test_the_gain_is_at_least_the_penalised_surrogate(seed, distance):
    logits = oracle.random_policy(seed)
    old, new = logits.softmax(1), (logits + oracle.random_policy(seed + 1, distance)).softmax(1)
    assert oracle.value(new) - oracle.value(old) >= bound(new, old) - 1e-12


@settings(max_examples=5)
@given(SEEDS)
def test_maximising_the_bound_always_gains(seed):
    policy = oracle.random_policy(seed).softmax(1)
    for _ in range(5):
        greedy = oracle.policy_iteration(policy)[1]
        best = max((policy.lerp(greedy, 0.5**power) for power in range(10)), key=lambda new: bound(new, policy))
        assert oracle.value(best) - oracle.value(policy) >= bound(best, policy) > 0
        policy = best


def expected_gradient(learner, model, advantage_of):
    """Returns the learner's expected gradient of the objective, with the aggregation's constant taken out.

    The sampler's log-probabilities are made up, so that the sampler weight gives each completion its probability.
    """
    table = oracle.policy_of(model).detach()
    rollouts = [Rollout(PROMPT, Episode(list(c), [], "end_token"), [advantage_of(c)] * len(c)) for c in COMPLETIONS]
    for rollout, logprobs in zip(rollouts, tiny.naive_logprobs(model, rollouts), strict=True):
        rollout.episode.logprobs[:] = (logprobs - oracle.chance(table, (*rollout.episode.token_ids,)).log()).tolist()
    learner.update(rollouts, lr=0.0)
    return {name: -len(rollouts) * HORIZON * value for name, value in tiny.applied_gradient(learner).items()}


def test_the_expected_rloo_gradient_is_the_policy_gradient(folder):
    learner = tiny.learner_for(
        folder, SHORT, "algorithm={advantage: {type: rloo}, kl: {coef: 0}, aggregation: constant}"
    )
    model = tiny.load_naive(folder)
    chances = [oracle.chance(oracle.policy_of(model).detach(), c).item() for c in COMPLETIONS]

    def over_partners(completion):
        groups = [[REWARDS[completion], REWARDS[partner]] for partner in COMPLETIONS]
        pairs = group_advantages(groups, learner.recipe.algorithm.advantage)
        return sum(chance * own for chance, (own, _) in zip(chances, pairs, strict=True))

    exact = tiny.gradient_of(oracle.value(oracle.policy_of(model)), model)
    assert tiny.relative_error(expected_gradient(learner, model, over_partners), exact) < 1e-4


@pytest.mark.parametrize(("kl", "entropy"), [(0.5, 0), (0, 0.5)])
def test_the_expected_gradient_of_a_penalty_holds_the_occupancy_fixed(folder, kl, entropy):
    algorithm = f"algorithm={{kl: {{coef: {kl}}}, entropy_bonus: {entropy}, aggregation: constant}}"
    learner, model = tiny.learner_for(folder, SHORT, algorithm), tiny.load_naive(folder)
    reference = oracle.policy_of(model).detach()
    tiny.shake(learner.policy)
    model.load_state_dict(dict(learner.policy.weights()))

    def exact(occupancy_of):
        policy = oracle.policy_of(model)
        by_state = -(policy * (kl * (policy / reference).log() + entropy * policy.log())).sum(1)
        return tiny.gradient_of(occupancy_of(policy) @ by_state, model)

    actual = expected_gradient(learner, model, lambda _: 0.0)
    assert tiny.relative_error(actual, exact(lambda policy: oracle.occupancy(policy.detach()))) < 1e-4
    assert tiny.relative_error(actual, exact(oracle.occupancy)) > 0.02


@pytest.mark.parametrize("method", [*tiny.FIRST_ORDER, "loss: {type: trpo, target: 0.03}", "advantage: {type: gae}"])
@pytest.mark.slow
def test_every_method_gets_close_to_the_optimum(folder, method):
    epochs = 1 if "trpo" in method else 2
    learner = tiny.learner_for(folder, SHORT, f"algorithm={{{method}, kl: {{coef: 0}}, epochs: {epochs}}}")
    model, optimum = tiny.load_naive(folder), max(REWARDS.values())
    assert oracle.value(oracle.policy_of(model)) < 0.4 * optimum
    stop_rule = StopRule(frozenset([tiny.EOS]), tiny.make_tokenizer())
    with closing(EmbeddedSampler(learner.policy.scorer, stop_rule, 1 << 30)) as sampler:
        for step in range(60):
            groups = sampler.sample([Request(Prompt("", list(PROMPT)), 64, HORIZON, 1.0, derive_seed(step))])
            rewards = [[REWARDS[(*completion.token_ids,)] for completion in groups[0].episodes]]
            advantages = group_advantages(rewards, learner.recipe.algorithm.advantage)
            learner.update(rollouts_of(groups, advantages, rewards), lr=1e-3)
    model.load_state_dict(dict(learner.policy.weights()))
    assert oracle.value(oracle.policy_of(model)) > 0.95 * optimum
