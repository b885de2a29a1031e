"""The sparse kernels, behind the interface of the plain products."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...masks.sparse_products import Matrix
from ..check import Declined, FastPath
from . import sparse
from .launch import compiled_for
from .sparse_layout import Runs, cut_into_runs, tile_width


class CompiledMatrix(Matrix):
    is_fast = True

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        super().__init__(rows, columns, shape)
        self._layouts: dict[int, Runs] = {}

    def multiply(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        return sparse.multiply(self._runs(len(x)), values, x, bias)

    def correlate(self, grad: Tensor, x: Tensor) -> Tensor:
        return sparse.correlate(self._runs(len(x)), grad, x)

    def _runs(self, samples: int) -> Runs:
        width = tile_width(samples)
        if width not in self._layouts:
            self._layouts[width] = cut_into_runs(self._rows, self._columns, self._shape, width)
        return self._layouts[width]


class CompiledProducts(FastPath):
    mirrors, key, device = ("masks.sparse_products",), None, torch.device("cpu")

    def __init__(self, like: Tensor) -> None:
        if not compiled_for(like):
            raise Declined

    def run(self) -> type[Matrix]:
        return CompiledMatrix

    def sample(self) -> tuple[Any, ...]:
        return (torch.empty(150, 140, dtype=torch.float32, device="cpu").normal_(),)

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        (dense,) = args
        mask, found = torch.rand_like(dense) < 0.2, {}
        matrix, values = result(*mask.nonzero().T, dense.shape), dense[mask]
        for rows in (9, 70):  # each has a tile width of its own
            x, grad = (dense.new_empty(rows, size).normal_() for size in (140, 150))
            found[f"product of {rows}"] = matrix.multiply(values, x, grad[0])
            found[f"gradient of {rows}"] = matrix.correlate(grad, x)
        return found
