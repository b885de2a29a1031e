"""Formulas that several tasks share."""

import math

from torch import Tensor


def wrap_angle(angle: Tensor) -> Tensor:
    """The same direction, in [−π, π]."""
    return angle - math.tau * (angle / math.tau).round()


def normal(uniform: Tensor) -> Tensor:
    """Standard normal draws, made from uniform ones."""
    return math.sqrt(2.0) * (2.0 * uniform - 1.0).clamp(min=-1.0 + 1e-7).erfinv()
