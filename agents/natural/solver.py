"""Conjugate gradient that never reads a value on the host."""

from collections.abc import Callable

import torch
from torch import Tensor


def conjugate_gradient(
    times: Callable[[Tensor], Tensor], target: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Solve `times(x)` = target, and return x and the residual. Each row is a system of its own.

    Stopping early would need the host to read the residual. Instead, once it is down to rounding
    error, the remaining steps have length zero.
    """
    solution, residual, direction = torch.zeros_like(target), target, target
    square = _dot(residual, residual)
    negligible = square * torch.finfo(target.dtype).eps ** 2
    for _ in range(steps):
        product = times(direction)
        curvature = _dot(direction, product)
        finished = (square <= negligible) | (curvature <= 0)
        length = torch.where(finished, 0.0, square / curvature)
        solution, residual = solution + length * direction, residual - length * product
        previous, square = square, _dot(residual, residual)
        direction = residual + torch.where(finished, 0.0, square / previous) * direction
    return solution, residual


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
