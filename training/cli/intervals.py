"""Estimates with 95% confidence intervals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    """The interval is None where one sample leaves it unknown."""

    value: float
    low: float | None
    high: float | None

    def __format__(self, spec: str) -> str:
        if self.low is None:
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def interquartile_mean(samples: np.ndarray, axis: int = 0) -> Any:
    """The mean of the middle half, as in Agarwal et al. (2021)."""
    return stats.trim_mean(samples, 0.25, axis=axis)


def bootstrap_bounds(samples: np.ndarray, statistic: Callable[..., Any]) -> Any:
    """The percentile interval of a statistic along the first axis, for two samples or more."""
    options = {"n_resamples": 2000, "batch": 50, "method": "percentile", "rng": 0}
    return stats.bootstrap((samples,), statistic, **options).confidence_interval


def bootstrap(samples: np.ndarray, statistic: Callable[..., Any]) -> Estimate:
    bounds = map(float, bootstrap_bounds(samples, statistic)) if len(samples) > 1 else (None, None)
    return Estimate(float(statistic(samples)), *bounds)


def proportion(outcomes: np.ndarray) -> Estimate:
    """With Wilson's interval, which unlike the bootstrap's is not empty at 0% and 100%."""
    interval = stats.binomtest(int(outcomes.sum()), len(outcomes)).proportion_ci(method="wilson")
    return Estimate(float(outcomes.mean()), float(interval.low), float(interval.high))
