"""Where a weight matrix is active, and the products that touch only those places."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from .sparse_products import Matrix, matrix_for

_Kind = TypeVar("_Kind", bound=Matrix)


class Pattern:
    """The active places of an [out_features, in_features] matrix W. It never changes.

    Edge e joins input `inputs[e]` to output `outputs[e]`, and `values[e]` is its weight. No edge
    may be listed twice. The products take [rows, features] matrices in any layout, return
    contiguous ones, and record nothing for autograd.
    """

    def __init__(self, outputs: Tensor, inputs: Tensor, shape: tuple[int, int]) -> None:
        self.out_features, self.in_features = self.shape = shape
        self.outputs, self.inputs = (i.to(torch.int64, copy=True) for i in (outputs, inputs))
        self.edges = len(outputs)
        for side, units, size in (("output", outputs, shape[0]), ("input", inputs, shape[1])):
            _check(f"the list of {side}s", units, self.edges)
            if len(stray := units[(units < 0) | (units >= size)]):
                raise ValueError(f"an edge names {side} {int(stray[0])}, outside 0 to {size - 1}")
        if max(self.edges, *shape) >= 2**31:
            raise ValueError("a sparse layer takes fewer than 2³¹ edges, inputs and outputs")
        self._places = self.outputs * self.in_features + self.inputs
        _check_distinct(self._places, self.in_features)
        self._matrices: dict[Any, Any] = {}

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Pattern":
        """The edges of a boolean matrix, in the order of `weight[mask]`."""
        outputs, inputs = mask.nonzero(as_tuple=True)
        return cls(outputs, inputs, (mask.shape[0], mask.shape[1]))

    def gather(self, dense: Tensor) -> Tensor:
        """The active entries of a matrix of W's shape."""
        _check("the weight", dense, *self.shape)
        return matrix_for(dense).take(dense.detach().reshape(-1), self._places)

    def scatter(self, values: Tensor) -> Tensor:
        """W itself: zero but for `values`."""
        _check("the values", values, self.edges)
        size = self.out_features * self.in_features
        return matrix_for(values).put(values, self._places, size).view(self.shape)

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x Wᵀ + bias."""
        _check("the values", values, self.edges)
        _check("the input", x, x.shape[0], self.in_features, like=values)
        if bias is not None:
            _check("the bias", bias, self.out_features, like=values)
        return self.matrix(matrix_for(x)).multiply(values, x, bias)

    def backward_input(self, values: Tensor, grad: Tensor) -> Tensor:
        """grad W."""
        _check("the values", values, self.edges)
        _check("the gradient", grad, grad.shape[0], self.out_features, like=values)
        return self.matrix(matrix_for(grad), transposed=True).multiply(values, grad, None)

    def backward_values(self, grad: Tensor, x: Tensor) -> Tensor:
        """The active entries of gradᵀ x."""
        _check("the input", x, x.shape[0], self.in_features)
        _check("the gradient", grad, x.shape[0], self.out_features, like=x)
        return self.matrix(matrix_for(x)).correlate(grad, x)

    def backward(self, values: Tensor, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the input, the values and the bias, in one pass."""
        _check("the values", values, self.edges)
        _check("the input", x, x.shape[0], self.in_features, like=values)
        _check("the gradient", grad, x.shape[0], self.out_features, like=values)
        return self.matrix(matrix_for(x), transposed=True).pull(values, grad, x)

    def matrix(self, kind: type[_Kind], transposed: bool = False) -> _Kind:
        """W or its transpose, made when first used."""
        if (key := (kind, transposed)) not in self._matrices:
            sides = [(self.outputs, self.out_features), (self.inputs, self.in_features)]
            (rows, height), (columns, width) = sides[::-1] if transposed else sides
            self._matrices[key] = kind(rows, columns, (height, width))
        return self._matrices[key]


def _check_distinct(places: Tensor, in_features: int) -> None:
    if (places.diff() <= 0).any():
        places = places.sort().values
        if len(twice := places[1:][places.diff() == 0]):
            output, input = divmod(int(twice[0]), in_features)
            raise ValueError(f"the edge from input {input} to output {output} is listed twice")


def _check(name: str, tensor: Tensor, *shape: int, like: Tensor | None = None) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} should have shape {shape}, not {tuple(tensor.shape)}")
    if like is not None and (tensor.dtype is not like.dtype or tensor.device != like.device):
        raise ValueError(
            f"{name} should be {like.dtype} on {like.device}, not {tensor.dtype} on {tensor.device}"
        )
