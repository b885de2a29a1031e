"""Estimates with 95% confidence intervals."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import stats

if TYPE_CHECKING:  # `compare` runs without torch
    from .evaluation import Evaluation

_BOOTSTRAP: dict[str, Any] = {"n_resamples": 2000, "batch": 50, "method": "percentile", "rng": 0}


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
    return stats.bootstrap((samples,), statistic, **_BOOTSTRAP).confidence_interval


def bootstrap(samples: np.ndarray, statistic: Callable[..., Any]) -> Estimate:
    bounds = map(float, bootstrap_bounds(samples, statistic)) if len(samples) > 1 else (None, None)
    return Estimate(float(statistic(samples)), *bounds)


def share_of_baseline(tasks: Sequence[tuple[np.ndarray, np.ndarray]]) -> Estimate:
    """The interquartile mean over all runs of score / (mean score of that task's baseline).

    `tasks` holds each one's scores and its baseline's, whose mean must be positive. The bootstrap
    is stratified: runs are drawn within each task. So are the baseline's, whose mean is no better
    known. An array that is given twice is drawn once.
    """
    strata = {id(samples): samples for task in tasks for samples in task}

    def statistic(*draws: np.ndarray, axis: int = -1) -> Any:
        drawn, shares = dict(zip(strata, draws, strict=True)), []
        for own, baseline in tasks:
            # A draw in which the baseline scores nothing puts no bound on the share.
            mean = drawn[id(baseline)].mean(axis, keepdims=True).clip(1e-9 * baseline.mean())
            shares.append(drawn[id(own)] / mean)
        return interquartile_mean(np.concatenate(shares, axis), axis)

    samples, bounds = list(strata.values()), (None, None)
    if min(map(len, samples)) > 1:
        bounds = map(float, stats.bootstrap(samples, statistic, **_BOOTSTRAP).confidence_interval)
    return Estimate(float(statistic(*samples)), *bounds)


def proportion(outcomes: np.ndarray) -> Estimate:
    """With Wilson's interval, which unlike the bootstrap's is not empty at 0% and 100%."""
    interval = stats.binomtest(int(outcomes.sum()), len(outcomes)).proportion_ci(method="wilson")
    return Estimate(float(outcomes.mean()), float(interval.low), float(interval.high))


def scores(evaluations: Sequence["Evaluation"]) -> dict[str, Any]:
    """Intervals are over episodes, or with several evaluations over their means."""

    def estimate(samples: list[Any], of_outcomes: bool = False) -> Estimate:
        if len(samples) > 1:
            return bootstrap(np.mean(samples, axis=1), np.mean)
        return proportion(samples[0]) if of_outcomes else bootstrap(samples[0], np.mean)

    successes = [each.successes for each in evaluations]
    return {
        "episodes": sum(len(each.returns) for each in evaluations),
        "return": estimate([each.returns for each in evaluations]),
        "success": None if successes[0] is None else estimate(successes, of_outcomes=True),
        "length": estimate([each.lengths for each in evaluations]),
    }
