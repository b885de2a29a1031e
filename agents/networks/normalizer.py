"""Running statistics that live inside a network, and so sync, save and export with its weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.cpu.dense import standardise
from ..backends.cpu.launch import compiled_for
from ..backends.cpu.moments import merge_moments

_NARROW = 32  # columns; torch sums fewer slowly, and more faster than the kernel


class Moments(nn.Module):
    """The mean and variance of everything seen so far, in float64."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(tuple(shape), dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    @torch.no_grad()
    def update(self, samples: Tensor) -> None:
        """Merge a batch (Chan et al. 1979). One that holds NaN or infinity is ignored."""
        samples = samples.reshape(-1, *self.mean.shape)
        is_exact = self.mean.is_cpu and self.mean.dtype is torch.float64
        if compiled_for(samples) and is_exact and self.mean.numel() <= _NARROW:
            rows = samples.reshape(len(samples), self.mean.numel()).contiguous().numpy(force=True)
            kept = (buffer.numpy().reshape(-1) for buffer in (self.mean, self.variance, self.count))
            merge_moments(rows, *kept, np.empty((2, self.mean.numel())))
            return
        samples = samples.to(self.mean.dtype)
        mean = samples.mean(0)
        variance = (samples - mean).square().mean(0)
        count = self.count + len(samples)
        share, shift = len(samples) / count, mean - self.mean
        variance = torch.lerp(self.variance, variance, share) + share * (1 - share) * shift**2
        usable = variance.isfinite().all()
        self.mean.add_(torch.where(usable, share * shift, 0.0))
        self.variance.copy_(torch.where(usable, variance, self.variance))
        self.count.copy_(torch.where(usable, count, self.count))


class Normalizer(Moments):
    """Standardises observations. Calling it never changes it: agents `update` between rollouts."""

    LIMIT = 10.0

    def gain(self) -> Tensor:
        return (self.variance + 1e-8).rsqrt()

    def forward(self, observation: Tensor) -> Tensor:
        scaled = (observation - self.mean) * self.gain()
        return scaled.to(observation.dtype).clamp(-self.LIMIT, self.LIMIT)

    def frozen(self) -> "FrozenNormalizer":
        return FrozenNormalizer(self.mean, self.gain())


class FrozenNormalizer:
    """The same map without autograd, for many calls between two updates."""

    def __init__(self, mean: Tensor, gain: Tensor) -> None:
        self._mean, self._gain = mean, gain

    def __call__(self, observation: Tensor) -> Tensor:
        return standardise(observation, self._mean, self._gain, Normalizer.LIMIT)
