"""Where a weight matrix is active, and the products that touch only those places."""

import warnings
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels import sparse as kernels
from ..kernels.launch import compiled_for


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
        self._by_output = _compress(self.outputs, self.inputs, shape)

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Pattern":
        """The edges of a boolean matrix, in the order of `weight[mask]`."""
        outputs, inputs = mask.nonzero(as_tuple=True)
        return cls(outputs, inputs, (mask.shape[0], mask.shape[1]))

    def gather(self, dense: Tensor) -> Tensor:
        """The active entries of a matrix of W's shape."""
        _check("the weight", dense, *self.shape)
        return _take(dense, self._places)

    def scatter(self, values: Tensor) -> Tensor:
        """W itself: zero but for `values`."""
        _check("the values", values, self.edges)
        return _put(values, self._places, self.shape)

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x Wᵀ + bias."""
        _check("the values", values, self.edges)
        _check("the input", x, len(x), self.in_features, like=values)
        if bias is not None:
            _check("the bias", bias, self.out_features, like=values)
        return self._by_output.multiply(values, x, bias)

    def backward_input(self, values: Tensor, grad: Tensor) -> Tensor:
        """grad W."""
        _check("the values", values, self.edges)
        _check("the gradient", grad, len(grad), self.out_features, like=values)
        return self._by_input.multiply(values, grad, None)

    def backward_values(self, grad: Tensor, x: Tensor) -> Tensor:
        """The active entries of gradᵀ x."""
        _check("the input", x, len(x), self.in_features)
        _check("the gradient", grad, len(x), self.out_features, like=x)
        return self._by_output.correlate(grad, x)

    @cached_property
    def _places(self) -> Tensor:
        return self.outputs * self.in_features + self.inputs

    @cached_property
    def _by_input(self) -> "_CompressedRows":
        return _compress(self.inputs, self.outputs, (self.in_features, self.out_features))


class _CompressedRows(NamedTuple):
    """CSR indices. `order` lists the edges row by row, and is None if they already are."""

    starts: Tensor
    columns: Tensor
    order: Tensor | None
    shape: tuple[int, int]

    def multiply(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.order is not None:
            values = _take(values, self.order)
        if compiled_for(x):
            return kernels.multiply(*self._arrays(), values, x, bias)
        out = (self._matrix(_widened(values)) @ _widened(x).T).T.contiguous()
        return (out if bias is None else out.add_(bias.detach())).to(x.dtype)

    def correlate(self, grad: Tensor, x: Tensor) -> Tensor:
        if compiled_for(x):
            values = kernels.correlate(*self._arrays(), grad, x)
        else:
            zeros = self._matrix(_widened(x.new_zeros(len(self.columns))))
            product = torch.sparse.sampled_addmm(zeros, _widened(grad).T, _widened(x))
            values = product.values().to(x.dtype)
        return values if self.order is None else _put(values, self.order, values.shape)

    def _arrays(self) -> tuple[Any, Any]:
        # Unsigned, or Numba tests every index for being negative.
        return self.starts.numpy().view(np.uint32), self.columns.numpy().view(np.uint32)

    def _matrix(self, values: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            return torch.sparse_csr_tensor(
                self.starts, self.columns, values.contiguous(), self.shape, check_invariants=False
            )


def _compress(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> _CompressedRows:
    if max(len(rows), *shape) >= 2**31:
        raise ValueError("a sparse layer takes fewer than 2³¹ edges, inputs and outputs")
    places, order = rows * shape[1] + columns, None
    if (places.diff() <= 0).any():
        places, order = places.sort()
        if len(twice := places[1:][places.diff() == 0]):
            output, input = divmod(int(twice[0]), shape[1])
            raise ValueError(f"the edge from input {input} to output {output} is listed twice")
        columns = columns[order]
    starts = torch.searchsorted(places, torch.arange(shape[0] + 1, device=rows.device) * shape[1])
    return _CompressedRows(starts.int(), columns.int(), order, shape)


def _take(source: Tensor, places: Tensor) -> Tensor:
    if compiled_for(source) and places.is_cpu:
        return kernels.take(source, places)
    return source.detach().take(places)


def _put(values: Tensor, places: Tensor, shape: tuple[int, ...]) -> Tensor:
    out = values.new_zeros(shape)
    if compiled_for(values) and places.is_cpu:
        return kernels.put(values, places, out)
    return out.put_(places, values.detach())


def _widened(tensor: Tensor) -> Tensor:
    """Torch's sparse operators lack the 16-bit types."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _check(name: str, tensor: Tensor, *shape: int, like: Tensor | None = None) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} should have shape {shape}, not {tuple(tensor.shape)}")
    if like is not None and (tensor.dtype is not like.dtype or tensor.device != like.device):
        raise ValueError(
            f"{name} should be {like.dtype} on {like.device}, not {tensor.dtype} on {tensor.device}"
        )
