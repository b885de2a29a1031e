"""Merges a batch into running statistics. `normalizer.Moments.update` is the plain form."""

import math
from typing import Any

from .launch import kernel


@kernel
def merge_moments(samples: Any, mean: Any, variance: Any, count: Any, merged: Any) -> None:
    """`samples` is [row, column], and `merged` is [2, column], to work in."""
    share = len(samples) / (count[0] + len(samples))
    for j in range(len(mean)):
        total = squares = 0.0
        for n in range(len(samples)):
            total += samples[n, j]
        centre = total / len(samples)
        for n in range(len(samples)):
            squares += (samples[n, j] - centre) ** 2
        shift = centre - mean[j]
        merged[0, j] = mean[j] + share * shift
        merged[1, j] = (1 - share) * (variance[j] + share * shift**2) + share * squares / len(
            samples
        )
        if not merged[1, j] < math.inf:
            return
    for j in range(len(mean)):
        mean[j], variance[j] = merged[0, j], merged[1, j]
    count[0] += len(samples)
