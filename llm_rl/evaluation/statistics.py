"""Confidence intervals and estimates for scores. Each problem is one observation, however many replies it has."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist

import numpy as np

Interval = tuple[float, float]

_ROUNDING_ERROR = 1e-12
# Both were chosen by simulation, to keep coverage near 95% for light and heavy tails alike.
_UNSEEN_EXTREME_WEIGHT = 0.5  # in problems
_SKEWNESS_WEIGHT = 1.5


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Returns the unbiased estimate of pass@k: the chance that k samples, drawn without replacement, include a pass."""
    k = min(k, samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def rate_interval(rates: Sequence[float]) -> Interval:
    """Returns the 95% interval for the mean of the problems' pass rates.

    It is Wilson's interval with an effective sample size: the number of yes-or-no trials that would give the same
    variance. Rates between 0 and 1 vary less than such trials, which narrows the interval. But if very few problems
    are solved, or very few unsolved, a low variance may be luck, so the narrowing is phased in as those counts grow.
    """
    count = len(rates)
    mean = float(np.mean(rates))
    rarer = count * min(mean, 1 - mean)
    dispersion = min(float(np.var(rates, ddof=1)) / (mean * (1 - mean)), 1) if rarer > 0 and count > 1 else 1
    dispersion += (1 - dispersion) / (1 + (rarer / 2) ** 2)
    spread = _quantile(0.95) ** 2 * dispersion / count
    centre = mean + spread / 2
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return max(min((centre - half) / (1 + spread), mean), 0), min(max((centre + half) / (1 + spread), mean), 1)


def mean_interval(values: Sequence[float]) -> Interval:
    """Returns the 95% interval for the mean of the problems' scores, which may be on any scale.

    Student's interval misses too often when scores are skewed or mostly zero, as a sample that lacks the rare large
    scores has both a low mean and a low variance. So each end allows for skewness, and for an extreme not yet seen.
    """
    scores = np.asarray(values, dtype=float)
    mean = float(scores.mean())
    size = float(np.abs(scores).max())
    if np.ptp(scores) <= _ROUNDING_ERROR * size:
        # All scores are equal, but some unseen problems may still differ, by as much as the score itself.
        half = rate_interval([0] * len(scores))[1] * (size or 1)
        return mean - half, mean + half
    deviations = scores / size - mean / size  # scaled, so that their powers neither overflow nor vanish
    return mean - size * _upper_margin(-deviations), mean + size * _upper_margin(deviations)


def difference_interval(differences: Sequence[float], confidence: float = 0.95, *, is_rate: bool = True) -> Interval:
    """Returns the interval for the mean of paired differences.

    One artificial win and one loss are added, so that the interval is not too narrow where few problems differ.
    Differences of pass rates lie between -1 and 1. Other scores have no known scale, so if their differences are all
    zero, the interval is (0, 0).
    """
    largest = float(max(map(abs, differences), default=0))
    if is_rate:
        low, high = _padded_interval(differences, largest or 1, _quantile(confidence))
        return max(low, -1), min(high, 1)
    if not largest:
        return 0.0, 0.0
    quantile = _student_quantile(confidence, max(len(differences) - 1, 1))
    low, high = _padded_interval([difference / largest for difference in differences], 1, quantile)
    return low * largest, high * largest


def _padded_interval(differences: Sequence[float], padding: float, quantile: float) -> Interval:
    padded = np.array([*differences, -padding, padding])
    half = quantile * padded.std(ddof=1) / math.sqrt(len(padded))
    return float(padded.mean() - half), float(padded.mean() + half)


def _upper_margin(deviations: np.ndarray) -> float:
    """Returns how far the true mean may lie above the sample mean, given each score's deviation from that mean."""
    count = len(deviations)
    squares = deviations**2
    # This is near 1 if one problem holds all the variance, and near 0 if many share it. The fewer that share it, the
    # larger an unseen extreme may be.
    concentration = (squares**2).sum() / squares.sum() ** 2
    padded = np.append(deviations, deviations.max() * (1 + concentration))
    weights = np.append(np.ones(count), _UNSEEN_EXTREME_WEIGHT)
    shift = np.average(padded, weights=weights)
    centred = padded - shift
    variance = np.average(centred**2, weights=weights)
    skewness = np.average(centred**2 * centred, weights=weights) / variance**1.5
    # As in Wilson's interval, the variance is taken at the interval's end, where skewness raises or lowers it.
    lean = _SKEWNESS_WEIGHT * skewness / math.sqrt(count)
    standard_errors = lean + math.hypot(lean, _student_quantile(0.95, count - 1))
    return float(shift + standard_errors * math.sqrt(variance / (weights.sum() - 1)))


def _quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


@lru_cache
def _student_quantile(confidence: float, degrees: int) -> float:
    """Returns the two-sided quantile of Student's t, by numerical integration.

    With t = sqrt(degrees) * tan(angle), the angle's density is proportional to cos(angle) ** (degrees - 1).
    """
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, angles))
