"""Products with a sparse matrix, for float32 on the CPU. `Pattern` checks their operands."""

import weakref
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...masks.sparse_products import Matrix
from ..check import Declined, FastPath
from ..threads import kernel_threads
from .launch import compiled_for
from .simd import LANES
from .sparse_kernels import BLOCK, IDENTITY, WIDE, line_start, put, sweep, take

_COST = 4  # of a multiply-add here, in dense ones
_NONE = np.empty(0, np.float32)

# Memory for `tiles` is used again, as faulting in new pages can take longer than a product.
_spare: deque[np.ndarray] = deque(maxlen=6)
_LARGEST_SPARE = 2**22  # floats


class CompiledMatrix(Matrix):
    """An operand with three axes is `tiles`."""

    is_fast = True

    @staticmethod
    def take(source: Tensor, places: Tensor) -> Tensor:
        return torch.from_numpy(_taken(_flat(source), places.numpy().view(np.uint64)))

    @staticmethod
    def put(source: Tensor, places: Tensor, size: int) -> Tensor:
        out = empty(size)
        put(_flat(source), places.numpy().view(np.uint64), out.numpy())
        return out

    def multiply(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        out = empty(rows := x.shape[0], self._shape[0])
        self.forward(rows, values, x, bias, out)
        return out

    def correlate(self, grad: Tensor, x: Tensor) -> Tensor:
        return self.backward(x.shape[0], None, x, grad, None)[0]

    def pull(self, values: Tensor, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        out = empty(rows := x.shape[0], self._shape[0])
        return out, *self.backward(rows, values, x, grad, out)

    def forward(
        self, rows: int, values: Tensor, x: Tensor, bias: Any, out: Tensor, after: int = IDENTITY
    ) -> None:
        """`multiply` into `out`, and then an activation."""
        self._sweep(rows, (self._sorted(values), _flat(bias), _NONE, _NONE), (x, None, out), after)

    def backward(
        self, rows: int, values: Any, x: Tensor, grad: Tensor, out: Any, before: int = IDENTITY
    ) -> tuple[Tensor, Tensor]:
        """`pull` into any `out`, and on through the activation that gave `grad`."""
        sums, totals = (np.zeros(size, np.float32) for size in (self._edges, self._shape[1]))
        values = np.zeros_like(sums) if out is None else self._sorted(values)
        self._sweep(rows, (values, _NONE, sums, totals), (x, grad, out), before)
        sums = sums if self._orders is None else _taken(sums, self._orders[1])
        return torch.from_numpy(sums), torch.from_numpy(totals)

    def _sweep(self, rows: int, vectors: Any, operands: Any, activation: int) -> None:
        (x, partner, out), features, width = operands, self._shape[1], _width(rows)
        is_tiled = _is_tiled(x), _is_tiled(partner), _is_tiled(out)
        room = (2 * BLOCK + (0 if is_tiled[0] else features)) * width
        sweep(
            _COST * (self._edges + sum(self._shape)) * max(rows, LANES),
            (*self._indices, *vectors),
            (_flat(x), _flat(partner), _flat(out)),
            is_tiled,
            (rows, features, width),
            activation,
            np.empty((kernel_threads(), room + LANES), np.float32),
        )

    def _sorted(self, values: Tensor) -> np.ndarray:
        return _flat(values) if self._orders is None else _taken(_flat(values), self._orders[0])

    @cached_property
    def _edges(self) -> int:
        return len(self._rows)

    @cached_property
    def _indices(self) -> list[np.ndarray]:
        """Unsigned, or Numba tests every index for being negative."""
        return [part.numpy().view(np.uint32) for part in self._compressed[:2]]

    @cached_property
    def _orders(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The order that sorts the edges and its inverse, or None if they are sorted."""
        order = self._compressed[2].numpy().astype(np.uint32)
        if (order[1:] > order[:-1]).all():
            return None
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return order, inverse


class CompiledProducts(FastPath):
    mirrors, key, device = ("masks.sparse_products",), None, torch.device("cpu")

    def __init__(self, like: Tensor) -> None:
        if not compiled_for(like):
            raise Declined

    def run(self) -> type[Matrix]:
        return CompiledMatrix

    def sample(self) -> tuple[Any, ...]:
        return (empty(150, 140).normal_(),)

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        (dense,), mask = args, torch.rand_like(args[0]) < 0.2
        places = mask.flatten().nonzero()[:, 0].flip(0)
        matrix = result(places // 140, places % 140, dense.shape)
        values = result.take(dense.flatten(), places)
        found = {"matrix": result.put(values, places, dense.numel())}
        for rows in (9, 70):  # each has a tile width of its own
            x, grad = (dense.new_empty(rows, size).normal_() for size in (140, 150))
            found[f"product of {rows}"] = matrix.multiply(values, x, grad[0])
            found[f"correlation of {rows}"] = matrix.correlate(grad, x)
            for index, part in enumerate(matrix.pull(values, x, grad)):
                found[f"gradient {index} of {rows}"] = part
        return found


def empty(*shape: int) -> Tensor:
    """Torch aligns it."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def tiles(rows: int, features: int) -> Tensor:
    """Room for a batch as [tile, feature, sample], which the kernels use as it lies."""
    width = _width(rows)
    size = -(-rows // width) * features * width
    try:
        room = _spare.pop()
    except IndexError:
        room = _NONE
    if len(room) < size + LANES:
        room = np.empty(size + LANES, np.float32)  # NumPy asks for huge pages, unlike torch
    array = room[line_start(room) :][:size].reshape(-1, features, width)
    if size <= _LARGEST_SPARE:
        weakref.finalize(array, _spare.append, room)  # when the last tensor on it has gone
    return torch.from_numpy(array)


def _width(rows: int) -> int:
    return WIDE if rows > 2 * LANES else LANES


def _is_tiled(operand: Tensor | None) -> bool:
    return operand is not None and operand.ndim == 3


def _flat(tensor: Tensor | None) -> np.ndarray:
    """A copy if it is not contiguous."""
    return _NONE if tensor is None else tensor.numpy(force=True).ravel()


def _taken(source: np.ndarray, places: np.ndarray) -> np.ndarray:
    take(source, places, out := np.empty(len(places), np.float32))
    return out
