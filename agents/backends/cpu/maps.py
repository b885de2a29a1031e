"""What a module does to each output of its last layer, such as σ = max(softplus(x + b), least)."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..symbolic import Map
from .launch import inlined
from .native import Floats, Structs, address, routine

_NAMES = ("add", "times", "at_least", "at_most", "relu", "tanh", "exp", "log", "softplus", "expln")
_ADD, _TIMES, _AT_LEAST, _AT_MOST, _RELU, _TANH, _EXP, _LOG, _SOFTPLUS, _EXPLN = range(10)


class _Step(NamedTuple):
    operation: int
    constant: float
    part: int
    parts: int  # 0 ends the program


class Maps:
    """One map for each equal part of a matrix's columns."""

    def __init__(self, maps: Sequence[Map]) -> None:
        steps = [
            _Step(_NAMES.index(name), constant, part, len(maps))._asdict()
            for part, each in enumerate(maps)
            for name, constant in each
        ]
        self._program, self._length = Structs(_Step, *steps, {}), len(steps)

    def __len__(self) -> int:
        return self._length

    def fields(self) -> dict[str, int]:
        """Those of a `Learner`."""
        return {"maps": apply.address, "program": self._program.address}

    def __call__(self, values: np.ndarray) -> None:
        slopes, (rows, size) = np.empty_like(values), values.shape
        apply(self._program.address, rows, address(values), address(slopes), size, size)


@routine
def apply(
    program: Annotated[Any, _Step], rows: int, values: Floats, slopes: Floats, down: int, size: int
) -> None:
    """In place. It also writes the slope of each new value in the old."""
    for n in range(rows):
        for j in range(size):
            value, slope, index = np.float64(values[n * down + j]), 1.0, 0
            while program[index].parts:
                operation, constant, part, parts = program[index]
                if part == j * parts // size:
                    value, factor = _apply(operation, value, constant)
                    slope *= factor
                index += 1
            values[n * down + j], slopes[n * down + j] = value, slope


@inlined
def _apply(operation: int, x: float, constant: float) -> tuple[float, float]:
    """The result and its slope, which at a kink is the one that torch takes."""
    if operation == _ADD:
        return x + constant, 1.0
    if operation == _TIMES:
        return x * constant, constant
    if operation == _AT_LEAST or operation == _AT_MOST:  # noqa: SIM109
        bound = np.float64(np.float32(constant))
        return (bound, 0.0) if (x < bound if operation == _AT_LEAST else x > bound) else (x, 1.0)
    if operation == _RELU:
        return (0.0, 0.0) if x <= 0 else (x, 1.0)
    if operation == _TANH:
        return math.tanh(x), 1 - math.tanh(x) ** 2
    if operation == _LOG:
        return math.log(x), 1 / x
    if operation == _EXPLN and x > 0:
        return math.log1p(x) + 1, 1 / (1 + x)
    if operation == _SOFTPLUS and x > 20:
        return x, 1.0
    grown = math.exp(x)
    return (math.log1p(grown), grown / (1 + grown)) if operation == _SOFTPLUS else (grown, grown)
