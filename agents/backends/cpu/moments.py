"""Running statistics, read and moved in place. `networks.normalizer` is the plain form."""

import math
from typing import Any

import numpy as np
import torch

from .native import Doubles, Floats, address, linked


def is_plain(moments: Any) -> bool:
    """Whether `InPlace` can take it. Casting a network also casts its statistics."""
    tensors = moments._buffers.values()
    return all(t.dtype is torch.float64 and t.is_cpu and t.is_contiguous() for t in tensors)


class InPlace:
    """The buffers that a `Moments` has now."""

    def __init__(self, moments: Any) -> None:
        self.arrays = {name: each.numpy() for name, each in moments._buffers.items()}
        self.size = self.arrays["mean"].size
        self._arrays = *self.arrays.values(), np.empty(2 * self.size)
        places = [address(each.reshape(-1), np.float64) for each in self._arrays]
        self.addresses = *places[:3], places[-1]  # the mean, variance, count, and scratch

    def update(self, rows: np.ndarray) -> None:
        merge(address(rows), rows.size // self.size, self.size, *self.addresses)


class Scaling:
    """A normaliser's mean, gain and limit, as of the last `read`."""

    def __init__(self, normalizer: Any, size: int) -> None:
        self.mean, self.gain, self.limit = np.zeros(size), np.ones(size), math.inf
        self._normalizer, self.moments = normalizer, None
        if normalizer is not None and is_plain(normalizer):
            self.moments = InPlace(normalizer)
            results = (address(each, np.float64) for each in (self.mean, self.gain))
            self._places = self.moments.size, *self.moments.addresses[:2], *results

    def read(self) -> tuple[np.ndarray, np.ndarray, float]:
        if (normalizer := self._normalizer) is not None:
            self.limit = float(normalizer.LIMIT)
            if self.moments and self.moments.size == len(self.mean):
                _read(float(self.moments.arrays["floor"]), *self._places)
            else:
                self.mean[:], self.gain[:] = normalizer.mean.ravel(), normalizer.gain().ravel()
        return self.mean, self.gain, self.limit


@linked
def _read(
    floor: float, size: int, mean: Doubles, variance: Doubles, same_mean: Doubles, gain: Doubles
) -> None:
    for i in range(size):
        spread, least = variance[i] + floor, 1e-12 * mean[i] * mean[i] + 1e-60
        same_mean[i], gain[i] = mean[i], 1 / math.sqrt(least if spread < least else spread)


@linked
def merge(
    x: Floats, rows: int, size: int, mean: Doubles, variance: Doubles, count: Doubles,
    scratch: Doubles,
) -> None:  # fmt: skip
    """`Moments.update`."""
    share, new_mean, new_variance = rows / (count[0] + rows), scratch, scratch + size
    for j in range(size):
        first, total, squares = np.float64(x[j]), 0.0, 0.0
        for n in range(rows):  # about the first row, so that an offset costs no precision
            centred = x[n * size + j] - first
            total, squares = total + centred, squares + centred * centred
        shift, spread = first + total / rows - mean[j], (squares - total * total / rows) / rows
        new_mean[j] = mean[j] + share * shift
        new_variance[j] = (1 - share) * (variance[j] + share * shift * shift) + share * spread
        if not new_variance[j] < math.inf:
            return
    for j in range(size):
        mean[j], variance[j] = new_mean[j], new_variance[j]
    count[0] += rows
