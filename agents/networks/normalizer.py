"""Running statistics that live inside a network, and so sync, save and export with its weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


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
        # Torch sums much faster along the last axis.
        rows = samples.reshape(-1, *self.mean.shape).movedim(0, -1)
        rows = rows.to(self.mean.dtype, memory_format=torch.contiguous_format, copy=True)
        mean = rows.mean(-1)
        variance = rows.sub_(mean.unsqueeze(-1)).square_().mean(-1)
        count = self.count + rows.shape[-1]
        share, shift = rows.shape[-1] / count, mean - self.mean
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
