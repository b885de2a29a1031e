"""The KL divergence between two forms of one policy."""

import copy
from typing import Any

from torch import Tensor, nn
from torch import distributions as D

from ..algorithms.rollout import weighted_mean


def mean_kl(old: D.Distribution, new: D.Distribution, weight: Tensor | None = None) -> Tensor:
    """KL(old, new), averaged over the batch shape."""
    try:
        kl = D.kl_divergence(_untransformed(old), _untransformed(new))
    except NotImplementedError:
        raise ValueError(
            f"torch has no closed-form KL divergence for a {type(new).__name__}. Use a Gaussian "
            "or categorical output, or add one with torch.distributions.kl.register_kl"
        ) from None
    kl = kl.reshape(*new.batch_shape, -1).sum(-1)
    return kl.mean() if weight is None else weighted_mean(kl, weight.expand_as(kl))


def detached(value: Any) -> Any:
    """A copy of a distribution that has no graph, and does not follow its parameters."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, D.Distribution):
        value = copy.copy(value)
        vars(value).update({name: detached(part) for name, part in vars(value).items()})
    return value


def _untransformed(distribution: D.Distribution) -> D.Distribution:
    """A fixed invertible map, such as tanh squashing, leaves the KL as it is."""
    while isinstance(distribution, D.TransformedDistribution):
        if _is_learnt(distribution.transforms):
            raise ValueError("the KL of a distribution with a learnt transform is not supported")
        distribution = distribution.base_dist
    return distribution


def _is_learnt(part: Any) -> bool:
    if isinstance(part, nn.Module):
        return any(p.requires_grad for p in part.parameters())
    if isinstance(part, D.Transform):
        return any(_is_learnt(v) for name, v in vars(part).items() if name not in _NOT_SETTINGS)
    if isinstance(part, list | tuple):
        return any(map(_is_learnt, part))
    return isinstance(part, Tensor) and part.requires_grad


_NOT_SETTINGS = ("_inv", "_cached_x_y")
