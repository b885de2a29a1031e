"""Lets the weights that survive pruning take over from those that went.

Hidden units are strongly correlated, so Gauss-Newton steps on the survivors restore most of what a
network computed. The first step is the update of Optimal Brain Surgeon (Hassibi and Stork 1993).
"""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from .divergence import detached, has_closed_kl, mean_kl
from .fisher import Fisher, flatten, unflatten
from .solver import conjugate_gradient
from .unfused import Unfused

_DAMPING = 0.01  # so that weights stay put where the data says little
_ROUNDS, _CG_STEPS = 3, 30
_SHARES = (1.0, 0.5, 0.25, 0.125, 0.0)  # of a step: the last puts the weights back
_SAMPLES = 4  # for each step, where the KL has no closed form
_NEGLIGIBLE_KL = 1e-4  # a hundredth of a usual policy update


@dataclass
class Passes:
    """Over the data. A backward pass counts as two, and a Fisher product as four."""

    count: int = 0


@contextmanager
def refitted(
    model: nn.Module,
    distribution: Callable[[], Distribution],
    fisher: Callable[[float], Fisher] | None = None,
) -> Generator[Passes]:
    """Change masks inside. The model is then fitted to the distribution that it gave before.

    `fisher(damping)` may give a faster operator than the general one.
    """
    with torch.no_grad():
        if not has_closed_kl(first := distribution()):
            distribution, fisher = _by_samples(distribution, first.sample((_SAMPLES,))), None

    passes = Passes()

    def now() -> Distribution:
        passes.count += 1
        with Unfused():
            return distribution()

    def error() -> Tensor:
        # In the other direction, a Gaussian would widen to cover what its mean can't fit.
        return mean_kl(now(), before)

    with torch.no_grad():
        before = detached(now())
    yield passes
    trainable = [p for p in model.parameters() if p.requires_grad]
    for _ in range(_ROUNDS):
        with torch.enable_grad():
            kl = error()
        if not (kl.requires_grad and kl > _NEGLIGIBLE_KL):
            return
        slopes = torch.autograd.grad(kl, trainable, materialize_grads=True)
        gradient = flatten(model.parameters(), dict(zip(trainable, slopes, strict=True)))
        metric = fisher(_DAMPING) if fisher else Fisher(model, distribution, _DAMPING)
        step, _ = conjugate_gradient(metric.__matmul__, -gradient, _CG_STEPS)
        passes.count += 2 + 1 + 4 * _CG_STEPS
        if not _descend(model, step, error, kl.detach()):
            return


def _by_samples(distribution: Any, samples: Tensor) -> Callable[[], Distribution]:
    """A stand-in whose KL is ½ (Δ log π)² at the samples, which is the true KL to second order."""
    return lambda: Normal(distribution().log_prob(samples), 1.0, validate_args=False)


@torch.no_grad()
def _descend(model: nn.Module, step: Tensor, error: Callable[[], Tensor], start: Tensor) -> bool:
    """Take the longest share of the step that lowers the error, or leave the model as it was."""
    if not step.isfinite().all():
        return False
    moves = unflatten(model.parameters(), step)
    saved = {p: p.clone() for p in moves if p.requires_grad}
    for share in _SHARES:
        for parameter, value in saved.items():
            parameter.copy_(value.add(moves[parameter], alpha=share))
        if share and error() < start:
            return True
    return False
