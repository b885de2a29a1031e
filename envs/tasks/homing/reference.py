"""The central-complex circuit of Stone et al. (2017), in its form with pontine cells."""

import math

import torch
from torch import Tensor

_NOISE = 0.1
_COLUMNS = 8


class StoneCircuit:
    """Sums optic flow by compass direction, and steers against the sum.

    The published `gain` is 0.0025, for trips of 1,500 steps. Ten times that suits short ones.
    The cells' noise comes from the circuit's own seeded generator.
    """

    def __init__(self, max_turn: float, gain: float = 0.025) -> None:
        self._max_turn, self._gain = max_turn, gain
        self._generator = torch.Generator().manual_seed(0)
        self._compass, self._memory = torch.zeros(_COLUMNS), torch.zeros(2 * _COLUMNS)
        self._preferred = math.tau / _COLUMNS * torch.arange(2 * _COLUMNS)
        ring = self._preferred[:_COLUMNS]
        self._inhibition = 0.5 * (1.0 - (ring - ring.unsqueeze(1)).cos())

    def __call__(self, observation: Tensor, is_init: Tensor) -> Tensor:
        sin, cos, flow, _ = observation.cpu().split([1, 1, 2, 1], 1)
        compass = torch.where(is_init.cpu(), 0.0, self._compass)
        memory = torch.where(is_init.cpu(), 0.5, self._memory)

        tl = self._fire(cos * self._preferred.cos() + sin * self._preferred.sin(), 6.8, 3.0)
        cl = self._fire(-tl, 3.0, -0.5).unflatten(1, (2, _COLUMNS))
        self._compass = self._fire(0.667 * cl.sum(1) - 0.333 * compass @ self._inhibition, 5.0, 0.0)
        tb = self._compass.repeat(1, 2)
        tn = self._noisy(flow).repeat_interleave(_COLUMNS, 1)
        self._memory = (memory + self._gain * ((tn - tb).clamp(0.0, 1.0) - 0.125)).clamp(0.0, 1.0)

        cpu4 = self._fire(self._memory, 5.0, 2.5)
        pontine = self._fire(cpu4, 5.0, 2.5)
        cpu1 = self._fire(0.5 * _crossed(cpu4, 1) - 0.5 * _crossed(pontine, 5) - tb, 7.5, -1.0)
        turn = 0.25 * (cpu1[:, :_COLUMNS] - cpu1[:, _COLUMNS:]).sum(1, keepdim=True)
        return (turn / self._max_turn).clamp(-1.0, 1.0).to(observation.device)

    def _fire(self, drive: Tensor, slope: float, bias: float) -> Tensor:
        return self._noisy((slope * drive - bias).sigmoid())

    def _noisy(self, rate: Tensor) -> Tensor:
        return (rate + _NOISE * torch.randn(rate.shape, generator=self._generator)).clamp(0.0, 1.0)


def _crossed(cells: Tensor, shift: int) -> Tensor:
    """Each hemisphere's view of the other, shifted by some columns in opposite directions."""
    first, second = cells.chunk(2, 1)
    return torch.cat([second.roll(shift, 1), first.roll(-shift, 1)], 1)
