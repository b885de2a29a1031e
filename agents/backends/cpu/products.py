"""A small linear layer's share of a Fisher product. Torch's products can be much slower."""

# pyright: reportCallIssue=false
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .chain import aligned, count_pieces, zeros
from .dense import BLOCK_ROWS, add_column_sums
from .gemm import TILE_ROWS, multiply
from .launch import Threaded, share


class Products:
    """For one batch `x`. Each result lasts until the next call, since new pages cost more."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self._x, self._weight, self._turned = _array(x), _array(weight), _array(weight.T)
        self._work, self._buffer = len(x) * weight.numel(), cache(lambda _, *shape: aligned(*shape))

    def outputs(self, bias: Tensor) -> Tensor:
        return self._affine("outputs", bias, self._turned, None)

    def jvp(self, dx: Tensor | None, d_weight: Tensor, d_bias: Tensor) -> Tensor:
        return self._affine("tangents", d_bias, _array(d_weight.T), dx)

    def vjp(self, d: Tensor, to_inputs: bool) -> list[Tensor]:
        """The gradients of the weight, of the bias and, if asked, of `x`."""
        pieces, (outputs, inputs) = count_pieces(len(d)), self._weight.shape
        sums = zeros(pieces, outputs, inputs), zeros(pieces, outputs)
        dx = self._buffer("dx", len(d) * to_inputs, inputs)
        _pull((1 + to_inputs) * self._work, _array(d), self._x, self._weight, *sums, dx)
        return list(map(torch.from_numpy, (sums[0].sum(0), sums[1].sum(0), dx)))

    def _affine(self, name: str, bias: Tensor, turned: Any, dx: Tensor | None) -> Tensor:
        out = self._buffer(name, len(self._x), len(bias))
        second = self._x[:0] if dx is None else _array(dx), self._turned
        _affine(self._work, _array(bias)[None], self._x, turned, *second, out)
        return torch.from_numpy(out)


def _array(tensor: Tensor) -> Any:
    return tensor.contiguous().numpy(force=True)


@Threaded
def _affine(part: int, parts: int, bias: Any, x: Any, a: Any, y: Any, b: Any, out: Any) -> None:
    first, stop = share(len(out), TILE_ROWS, part, parts)
    for low in range(first, stop, BLOCK_ROWS):
        high = min(low + BLOCK_ROWS, stop)
        block = out[low:high]
        multiply(bias, x[low:high], a, block)
        if len(y):
            multiply(block, y[low:high], b, block)


@Threaded
def _pull(
    part: int, parts: int, d: Any, x: Any, weight: Any, d_weight: Any, d_bias: Any, dx: Any
) -> None:
    for piece in range(part, len(d_bias), parts):
        first, stop = share(len(x), TILE_ROWS, piece, len(d_bias))
        for low in range(first, stop, BLOCK_ROWS):
            high = min(low + BLOCK_ROWS, stop)
            multiply(d_weight[piece], d[low:high].T, x[low:high], d_weight[piece])
            add_column_sums(d[low:high], d_bias[piece])
            if len(dx):
                multiply(d_bias[:0], d[low:high], weight, dx[low:high])
