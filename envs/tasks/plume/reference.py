"""Surge and cast: the classic strategy for tracking a plume."""

import math

import torch
from torch import Tensor

from ...maths import wrap_angle
from .bank import STEP_SECONDS

_SURGE_SECONDS = 0.2  # how long a surge outlasts the odour
_FIRST_CAST = 0.25  # m
_CAST_GROWTH = 1.8
_WIDEST_CAST = 1.6  # m
_CAST_ANGLE = math.radians(70.0)  # from upwind


class SurgeAndCast:
    """Flies upwind in odour, and otherwise crosswind in widening sweeps.

    It reads only the three published senses, and remembers the rest.
    """

    def __init__(self, max_speed: float, max_turn_rate: float) -> None:
        self._max_speed, self._max_turn = max_speed, max_turn_rate * STEP_SECONDS
        self._memory: Tensor | None = None

    def __call__(self, observation: Tensor, is_init: Tensor) -> Tensor:
        fresh = observation.new_tensor([0.0, _SURGE_SECONDS, 0.0, _FIRST_CAST])
        memory = torch.where(is_init, fresh, fresh if self._memory is None else self._memory)
        speed, gap, offset, target = memory.unbind(1)

        upwind = torch.atan2(-observation[:, 1], -observation[:, 0] - speed)
        smelt = observation[:, 2] > 0.0
        gap = torch.where(smelt, 0.0, gap + STEP_SECONDS)
        offset = torch.where(smelt, 0.0, offset - STEP_SECONDS * speed * upwind.sin())
        wider = (-_CAST_GROWTH * target).clamp(-_WIDEST_CAST, _WIDEST_CAST)
        target = torch.where(offset / target >= 1.0, wider, target)
        target = torch.where(smelt, _FIRST_CAST * target.sign(), target)

        error = wrap_angle(upwind + (gap > _SURGE_SECONDS) * _CAST_ANGLE * target.sign())
        throttle = error.cos().clamp(min=0.0)
        self._memory = torch.stack([self._max_speed * throttle, gap, offset, target], 1)
        return torch.stack([2.0 * throttle - 1.0, (error / self._max_turn).clamp(-1.0, 1.0)], 1)
