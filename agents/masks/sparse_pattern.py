"""Where a weight matrix is active, and the products that touch only those places."""

import warnings
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu import sparse as kernels
from ..backends.cpu.launch import compiled_for
from ..backends.cpu.sparse_layout import Runs, cut_into_runs, tile_width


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
        self._by_output = _Matrix(self.outputs, self.inputs, shape)
        self._by_input = _Matrix(self.inputs, self.outputs, (shape[1], shape[0]))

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


class _Matrix:
    """W or its transpose. Each of its layouts is made when first used."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self._rows, self._columns, self._shape = rows, columns, shape
        self._layouts: dict[int, Runs] = {}

    def multiply(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        if compiled_for(x):
            return kernels.multiply(self._runs(len(x)), values, x, bias)
        out = (self._csr(_widened(values)) @ _widened(x).T).T.contiguous()
        return (out if bias is None else out.add_(bias.detach())).to(x.dtype)

    def correlate(self, grad: Tensor, x: Tensor) -> Tensor:
        if compiled_for(x):
            return kernels.correlate(self._runs(len(x)), grad, x)
        zeros = self._csr(_widened(x.new_zeros(len(self._rows))))
        sums = torch.sparse.sampled_addmm(zeros, _widened(grad).T, _widened(x)).values()
        return _put(sums.to(x.dtype), self._compressed[2], sums.shape)

    def _runs(self, samples: int) -> Runs:
        width = tile_width(samples)
        if width not in self._layouts:
            self._layouts[width] = cut_into_runs(self._rows, self._columns, self._shape, width)
        return self._layouts[width]

    @cached_property
    def _compressed(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's first edge, each edge's column, and the order that sorts the edges."""
        order = (self._rows * self._shape[1] + self._columns).argsort()
        rows = torch.arange(self._shape[0] + 1, device=order.device)
        return torch.searchsorted(self._rows[order], rows).int(), self._columns[order].int(), order

    def _csr(self, values: Tensor) -> Tensor:
        starts, columns, order = self._compressed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            return torch.sparse_csr_tensor(
                starts, columns, values[order], self._shape, check_invariants=False
            )


def _take(source: Tensor, places: Tensor) -> Tensor:
    if compiled_for(source) and places.is_cpu:
        return kernels.take(source, places.numpy().view(np.uint64))
    return source.detach().take(places)


def _put(values: Tensor, places: Tensor, shape: tuple[int, ...]) -> Tensor:
    out = values.new_zeros(shape)
    if compiled_for(values) and places.is_cpu:
        return kernels.put(values, places.numpy().view(np.uint64), out)
    return out.put_(places, values.detach())


def _widened(tensor: Tensor) -> Tensor:
    """Torch's sparse operators lack the 16-bit types."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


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
