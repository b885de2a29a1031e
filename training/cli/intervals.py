"""Estimates with 95% confidence intervals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

_BATCHES, _RESAMPLES_A_BATCH = 40, 50


class Estimate(NamedTuple):
    """The interval is None where one sample leaves it unknown."""

    value: float
    low: float | None
    high: float | None

    def __format__(self, spec: str) -> str:
        if self.low is None:
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def interquartile_mean(samples: np.ndarray) -> Any:
    """The mean of the middle half along the first axis, as in Agarwal et al. (2021)."""
    return stats.trim_mean(samples, 0.25, axis=0)


def mean(samples: np.ndarray) -> Any:
    return samples.mean(0)


def bootstrap_bounds(samples: np.ndarray, statistic: Callable[[np.ndarray], Any]) -> np.ndarray:
    """The percentile interval of a statistic along the first axis, as [low or high, ...]."""
    generator, count = np.random.default_rng(0), len(samples)
    picks = (generator.integers(count, size=(count, _RESAMPLES_A_BATCH)) for _ in range(_BATCHES))
    draws = np.concatenate([statistic(samples[pick]) for pick in picks])
    return np.quantile(draws, [0.025, 0.975], axis=0)


def bootstrap(samples: np.ndarray, statistic: Callable[[np.ndarray], Any]) -> Estimate:
    if len(samples) < 2:
        return Estimate(float(statistic(samples)), None, None)
    low, high = bootstrap_bounds(samples, statistic).tolist()
    return Estimate(float(statistic(samples)), low, high)


def proportion(outcomes: np.ndarray) -> Estimate:
    """With Wilson's interval, which unlike the bootstrap's is not empty at 0% and 100%."""
    interval = stats.binomtest(int(outcomes.sum()), len(outcomes)).proportion_ci(method="wilson")
    return Estimate(float(outcomes.mean()), float(interval.low), float(interval.high))
