"""Gradient clipping and an Adam step on flat arrays. `descent.gradient_step` is the plain form."""

import math
from typing import Any

from numpy import float32 as f32

from .launch import kernel


@kernel
def clip_norm(gradient: Any, limit: float) -> float:
    """Scale the gradient to that norm at most, or clear it if not finite. Returns its old norm."""
    total = f32(0)
    for i in range(len(gradient)):
        total += gradient[i] * gradient[i]
    norm = math.sqrt(total)
    if not norm < math.inf:
        for i in range(len(gradient)):
            gradient[i] = 0
    elif norm + 1e-6 > limit:
        scale = f32(limit / (norm + 1e-6))
        for i in range(len(gradient)):
            gradient[i] *= scale
    return norm


@kernel
def adam_step(
    weights: Any, mean: Any, square: Any, gradient: Any, step: float,
    rate: float, beta1: float, beta2: float, eps: float, decay: float,
) -> None:  # fmt: skip
    """Step number `step` of AdamW (Loshchilov and Hutter 2019), counted from 1."""
    size, gain = f32(rate / (1 - beta1**step)), f32(1 / math.sqrt(1 - beta2**step))
    kept, floor = f32(1 - rate * decay), f32(eps)
    for i in range(len(weights)):
        mean[i] += f32(1 - beta1) * (gradient[i] - mean[i])
        square[i] = f32(beta2) * square[i] + f32(1 - beta2) * gradient[i] * gradient[i]
        weights[i] = kept * weights[i] - size * mean[i] / (math.sqrt(square[i]) * gain + floor)
