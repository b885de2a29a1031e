"""The natural-gradient step: conjugate gradient, then a line search on the true KL."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Distribution

from ..checks import Count, Natural, NonNegative, Positive, Share, checked
from ..readout import Reading
from ..seam import Number
from .divergence import detached, mean_kl
from .fisher import Fisher, flatten, unflatten
from .solver import conjugate_gradient
from .unfused import Unfused

Objective = Callable[[Distribution], Tensor]
Measure = Callable[[], tuple[Distribution, Tensor]]
Fraction = Annotated[Share, Field(gt=0)]


@dataclass(frozen=True)
class TrustRegionStep:
    """What a step did. If it was not accepted, `reason` says why and the model is unchanged."""

    accepted: bool
    reason: str | None
    kl: float
    expected_improvement: float
    actual_improvement: float
    cg_residual: float  # ‖g − F x‖ / ‖g‖
    backtracks: int


@checked
@dataclass(frozen=True, kw_only=True)
class TrustRegion:
    """Raises an objective as far as a limit on the KL divergence allows.

    Args:
        max_kl: The limit on the mean KL(old, new).
        damping: Added to the Fisher's diagonal.
        cg_steps: Fisher products for each step.
        line_search: Whether to shrink the step, up to `backtracks` times by `backtrack_ratio`,
            until the true KL is within the limit and the objective has risen. Without it, this is
            plain natural gradient, with a step size that meets the limit to second order.
    """

    max_kl: Positive = 0.01
    damping: NonNegative = 0.1
    cg_steps: Count = 10
    line_search: bool = True
    backtracks: Natural = 10
    backtrack_ratio: Fraction = 0.8

    def step(
        self,
        model: nn.Module,
        distribution: Callable[[], Distribution],
        objective: Objective,
        *,
        weight: Tensor | None = None,
        fisher: Fisher | None = None,
    ) -> TrustRegionStep:
        """Move the parameters of `model` to raise `objective(distribution())`.

        `distribution` runs the model, and must give the same result for the same weights. `weight`
        is each sample's share in the KL. Pass a `fisher` to take products on fewer samples.
        """
        _trainable(model)
        fisher = fisher or Fisher(model, distribution, self.damping, weight=weight)
        measure = measuring(model, distribution, objective)
        proposal = propose(model, measure, fisher, self.max_kl, self.cg_steps)
        return search(self, model, proposal, partial(attempt, model, measure, weight, proposal))


class Proposal(NamedTuple):
    """A full step, and what its trials are compared with."""

    step: Tensor
    start: list[Tensor]  # the trainable parameters
    old: Distribution
    before: Tensor  # the objective
    known: Tensor  # the gradient's norm, the expected improvement and the relative residual


def measuring(
    model: nn.Module, distribution: Callable[[], Distribution], objective: Objective
) -> Measure:
    # cuDNN has no backward pass in evaluation mode, and would round the trials differently.
    is_fused = any(isinstance(module, nn.RNNBase) for module in model.modules())

    def measure() -> tuple[Distribution, Tensor]:
        with Unfused() if is_fused else nullcontext():
            return (now := distribution()), objective(now)

    return measure


@torch.no_grad()
def propose(
    model: nn.Module, measure: Measure, fisher: Fisher, max_kl: Number, cg_steps: int
) -> Proposal:
    """The natural gradient, scaled to meet `max_kl` to second order."""
    trainable = _trainable(model)
    with torch.enable_grad():
        old, before = measure()
        found = torch.autograd.grad(before, trainable, materialize_grads=True)
    gradient = flatten(model.parameters(), dict(zip(trainable, found, strict=True)))
    direction, residual = conjugate_gradient(fisher.__matmul__, gradient, cg_steps)
    size = gradient.norm()
    # xᵀ F x comes from the residual, which saves a product.
    step = direction * (2 * max_kl / (direction @ (gradient - residual))).sqrt()
    known = torch.stack([size, gradient @ step, residual.norm() / size]).double()
    # A model may refuse NaN weights, so an unusable step is tried as zero, and `search` says so.
    step = torch.where(step.isfinite().all(), step, 0.0)
    return Proposal(step, [p.clone() for p in trainable], detached(old), before.detach(), known)


@torch.no_grad()
def attempt(
    model: nn.Module, measure: Measure, weight: Tensor | None, proposal: Proposal, share: Number
) -> Tensor:
    """Move by that share of the step. Gives the KL, the gain, and then what was `known`."""
    moves = unflatten(model.parameters(), proposal.step)
    for p, start in zip(_trainable(model), proposal.start, strict=True):
        if isinstance(share, Tensor):
            p.copy_(start.addcmul(moves[p], share))
        else:
            p.copy_(start.add(moves[p], alpha=share))
    new, after = measure()
    measured = mean_kl(proposal.old, new, weight), after - proposal.before
    return torch.cat([torch.stack([each.double() for each in measured]), proposal.known])


@torch.no_grad()
def search(
    region: TrustRegion, model: nn.Module, proposal: Proposal, attempt: Callable[[float], Tensor]
) -> TrustRegionStep:
    """Shrink the step until it is accepted, or undo it. The host reads the device once a trial."""
    accepted, reason, error, trial = False, None, math.nan, 0
    try:
        for trial in range(region.backtracks + 1 if region.line_search else 1):
            share = float(region.backtrack_ratio**trial)
            kl, gain, norm, expected, error = Reading(attempt(share)).get()
            if reason := _unusable(norm, expected):
                break
            reason = _refusal(region, kl, gain)
            if accepted := reason is None:
                return TrustRegionStep(True, None, kl, share * expected, gain, error, trial)
    finally:
        if not accepted:
            for parameter, start in zip(_trainable(model), proposal.start, strict=True):
                parameter.copy_(start)
    return TrustRegionStep(False, reason, 0.0, 0.0, 0.0, error, trial)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    if not (found := [p for p in model.parameters() if p.requires_grad]):
        raise ValueError("the model has nothing to train: all its parameters are frozen")
    return found


def _unusable(gradient_norm: float, expected: float) -> str | None:
    if not math.isfinite(gradient_norm):
        return "the gradient is not finite"
    if gradient_norm == 0:
        return "the gradient is zero"
    return None if math.isfinite(expected) else "the natural gradient is not finite"


def _refusal(region: TrustRegion, kl: float, gain: float) -> str | None:
    if not (math.isfinite(kl) and math.isfinite(gain)):
        return "the KL or the objective is not finite after the step"
    if region.line_search and kl > region.max_kl:
        return f"the line search failed: its smallest step has a KL of {kl:.3g}"
    if region.line_search and gain <= 0:
        return "the line search failed: no step within the KL limit raised the objective"
    return None
