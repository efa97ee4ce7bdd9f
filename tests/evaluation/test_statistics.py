import statistics
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl.evaluation.comparisons import UNCLEAR, compare
from llm_rl.evaluation.majority import majority_vote
from llm_rl.evaluation.scores import Scores
from llm_rl.evaluation.statistics import difference_interval, mean_interval, pass_at_k, rate_interval

# The samples of each problem, and how alike the problems are: 0.5 is mostly all or nothing, 1000 is all the same.
SHAPES = [(1, 1), (4, 2), (16, 0.5), (16, 5), (16, 1000)]


def simulate(rng, accuracy, problems, samples, likeness, trials, copies=1):
    chances = rng.beta(accuracy * likeness, (1 - accuracy) * likeness, (trials, 1, problems))
    return rng.binomial(samples, chances, (trials, copies, problems)) / samples


def scores_of(values):
    return Scores({number: [{"rewards": {"main": value}}] for number, value in enumerate(values)}, "main")


def coverage(accuracy, problems, shape, trials):
    runs = simulate(np.random.default_rng(0), accuracy, problems, *shape, trials)[:, 0]
    return statistics.fmean(low <= accuracy <= high for low, high in map(rate_interval, runs))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.slow
def test_intervals_cover_the_truth_at_500_problems(shape):
    assert all(0.93 <= coverage(accuracy, 500, shape, 2000) <= 0.97 for accuracy in (0.1, 0.3, 0.5, 0.7, 0.9))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("problems", "accuracies"), [(30, (0.1, 0.3, 0.5, 0.7, 0.9)), (30, (0.01, 0.03, 0.05)), (500, (0.002, 0.005, 0.01))]
)
def test_intervals_cover_the_truth_with_few_problems_or_near_zero(shape, problems, accuracies):
    assert statistics.fmean(coverage(accuracy, problems, shape, 600) for accuracy in accuracies) >= 0.92


def test_with_one_sample_the_interval_is_wilsons():
    assert rate_interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert rate_interval([0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)


@given(st.lists(st.integers(0, 8).map(lambda passed: passed / 8), min_size=1, max_size=50))
def test_an_interval_holds_its_estimate_and_is_never_empty(rates):
    low, high = rate_interval(rates)
    assert 0 <= low <= np.mean(rates) <= high <= 1
    assert high > low


@pytest.mark.parametrize("shape", [(1, 1), (16, 2)], ids=str)
@pytest.mark.parametrize(("problems", "copies"), [(30, 2), (500, 2), (200, 12)])
@pytest.mark.slow
def test_copies_of_one_model_are_seldom_called_different(shape, problems, copies):
    trials = simulate(np.random.default_rng(0), 0.4, problems, *shape, 1000, copies)
    verdicts = (compare({str(n): scores_of(rates) for n, rates in enumerate(t.tolist())})[0] for t in trials)
    assert statistics.fmean(any(row["verdict"] != UNCLEAR for row in rows) for rows in verdicts) <= 0.065
    intervals = (difference_interval(t[0] - t[1]) for t in trials)  # as for several samples of a 0-or-1 reward
    assert statistics.fmean(not low <= 0 <= high for low, high in intervals) <= 0.065


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    before, after = [1] * 100 + [0] * 100, [1] * 112 + [0] * 88
    assert rate_interval(after)[0] < rate_interval(before)[1]
    (row,), notes = compare({"before": scores_of(before), "after": scores_of(after)})
    assert (row["difference"], row["verdict"], notes) == (0.06, "better", [])


def sometimes(share, draw, mean):
    """Scores that are zero except on a share of the problems."""
    return lambda rng, size: draw(rng, size) * (rng.random((*size[:-1], 1)) < share), mean * share


def mirrored(draw, mean):
    """Scores out of 100 that are mostly at the maximum."""
    return lambda rng, size: 100 - 100 * draw(rng, size), 100 - 100 * mean


# How to draw scores, whose last axis is a problem's samples, and their true mean.
UNIFORM = (lambda rng, size: rng.random(size), 0.5)
EXPONENTIAL = (lambda rng, size: rng.exponential(1, size), 1)
GRADED = {
    "uniform": UNIFORM,
    "logits": (lambda rng, size: rng.normal(-3, 4, size), -3),
    "beta": (lambda rng, size: rng.beta(0.5, 4.5, size), 0.1),
    "exponential": EXPONENTIAL,
    "lognormal": (lambda rng, size: rng.lognormal(0, 1, size), np.exp(0.5)),
    "90% zeros": sometimes(0.1, *UNIFORM),
    "95% zeros": sometimes(0.05, *UNIFORM),
    "98% zeros": sometimes(0.02, *UNIFORM),
    "95% zeros, else exponential": sometimes(0.05, *EXPONENTIAL),
    "95% at the maximum": mirrored(*sometimes(0.05, *UNIFORM)),
}
SCORES = st.lists(st.floats(-1e100, 1e100, allow_subnormal=False), min_size=1, max_size=40)


def graded_coverage(shape, problems, samples, trials):
    draw, truth = GRADED[shape]
    runs = draw(np.random.default_rng(0), (trials, problems, samples)).mean(-1)
    return statistics.fmean(low <= truth <= high for low, high in map(mean_interval, runs))


def is_called(differences, confidence=0.95):
    low, high = difference_interval(differences, confidence, is_rate=False)
    return low > 0 or high < 0


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("shape", GRADED)
@pytest.mark.slow
def test_graded_intervals_cover_the_truth_at_500_problems(shape, samples):
    assert 0.93 <= graded_coverage(shape, 500, samples, 1500) <= 0.97


@pytest.mark.parametrize("shape", GRADED)
def test_graded_intervals_mostly_cover_the_truth_at_30_problems(shape):
    assert graded_coverage(shape, 30, 1, 400) >= 0.88


@given(SCORES)
def test_a_graded_interval_is_finite_and_holds_its_mean(scores):
    low, high = mean_interval(scores)
    assert -np.inf < low < np.mean(scores) < high < np.inf


@given(st.lists(st.integers(0, 9), min_size=2).filter(np.ptp), st.sampled_from([1e-200, -1, 100, 1e200]))
def test_graded_intervals_follow_a_change_of_scale(scores, factor):
    moved = sorted(end / factor - 7 for end in mean_interval([(score + 7) * factor for score in scores]))
    assert moved == pytest.approx(mean_interval(scores), abs=1e-6)
    scaled = difference_interval([score * factor for score in scores], is_rate=False)
    assert sorted(end / factor for end in scaled) == pytest.approx(difference_interval(scores, is_rate=False))


def test_few_or_equal_scores_claim_no_certainty():
    assert mean_interval([70]) == pytest.approx((14.5, 125.5), abs=0.1)
    assert mean_interval([70] * 500) == pytest.approx((69.47, 70.53), abs=0.01)
    assert mean_interval([0.1 + 0.2, 0.3]) == pytest.approx(mean_interval([0.3, 0.3]))
    low, high = mean_interval([0.4, 0.6])
    assert low < 0 < 1 < high


@pytest.mark.parametrize("problems", [2, 5, 30, 500])
@pytest.mark.parametrize("shape", GRADED)
def test_copies_of_one_model_are_seldom_called_different_on_graded_scores(shape, problems):
    first, second = GRADED[shape][0](np.random.default_rng(0), (2, 600, problems, 1))[..., 0]
    assert statistics.fmean(map(is_called, (first - second).tolist())) <= 0.065


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_graded_gains_are_called_on_any_scale(scale):
    rng = np.random.default_rng(0)
    rise = scale * (rng.beta(19, 1, 30) - rng.beta(3.8, 6.2, 30))
    low, high = difference_interval(rise.tolist(), is_rate=False)
    assert 0 < low < scale * (0.95 - 0.38) < high
    assert is_called((scale * rng.normal(0.01, 0.005, 30)).tolist())


@pytest.mark.parametrize("problems", [0, 1, 500])
def test_identical_graded_scores_are_never_called_different(problems):
    assert not is_called([0.0] * problems)


def test_a_graded_gain_needs_more_problems_than_luck_could_win():
    assert [is_called([3.0] * problems) for problems in range(1, 8)] == [False] * 5 + [True] * 2
    assert not is_called([3.0] * 7, confidence=0.999)


def test_differences_of_rates_stay_within_their_range():
    assert difference_interval([1, 1]) == pytest.approx((-0.48, 1), abs=1e-3)
    assert difference_interval([0] * 8) == pytest.approx((-0.2922, 0.2922), abs=1e-4)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(1, 9))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(outcomes, k):
    expected = statistics.fmean(map(any, combinations(outcomes, min(k, len(outcomes)))))
    assert pass_at_k(len(outcomes), sum(outcomes), k) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("replies", "score"),
    [
        ([("2", True), ("2.0", True), ("3", False)], 1),
        ([("2", True), ("2", True), ("0.5", False), ("1/2", False), (r"\frac{1}{2}", False)], 0),
        ([("2", True), ("3", False)], 0.5),
        ([("2", True), (None, False), (None, False)], 1),
        ([(None, False)], 0),
    ],
)
def test_the_majority_vote(replies, score):
    assert majority_vote(replies) == score
