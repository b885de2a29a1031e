"""What a `Pattern` computes with, in torch's own sparse operators."""

import warnings
from functools import cached_property

import torch
from torch import Tensor

from ..seam import stage


class Matrix:
    """A sparse matrix A with an entry at each (`rows[e]`, `columns[e]`)."""

    is_fast = False  # whether it can beat a dense product

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self._rows, self._columns, self._shape = rows, columns, shape

    @staticmethod
    def take(source: Tensor, places: Tensor) -> Tensor:
        return source.detach().index_select(0, places)

    @staticmethod
    def put(source: Tensor, places: Tensor, size: int) -> Tensor:
        """Zeros elsewhere."""
        return source.new_zeros(size).scatter_(0, places, source.detach())

    def multiply(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        """x Aᵀ + bias."""
        with torch.autocast(x.device.type, enabled=False):
            out = (self._csr(_widened(values)) @ _widened(x).T).T.contiguous()
        return (out if bias is None else out.add_(bias.detach())).to(x.dtype)

    def correlate(self, grad: Tensor, x: Tensor) -> Tensor:
        """The entries of gradᵀ x at the edges."""
        zeros = self._csr(_widened(x.new_zeros(len(self._rows))))
        sums = torch.sparse.sampled_addmm(zeros, _widened(grad).T, _widened(x)).values()
        return torch.empty_like(sums).scatter_(0, self._compressed[2], sums).to(x.dtype)

    def pull(self, values: Tensor, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Both products and the sum of x: for A = Wᵀ, the three gradients of a layer."""
        return self.multiply(values, x, None), self.correlate(grad, x), x.detach().sum(0)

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


@stage("sparse")
def matrix_for(like: Tensor) -> type[Matrix]:
    """The class that computes with tensors of that type and device."""
    return Matrix


def _widened(tensor: Tensor) -> Tensor:
    """Torch's sparse operators lack the 16-bit types."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
