"""Counts a model's weights. Sparsity counts weights, not biases."""

from typing import NamedTuple

from torch import nn

from .apply import maskable_weights
from .layers import masked_weights
from .sparse_linear import SparseLinear


class Count(NamedTuple):
    active: int
    total: int

    @property
    def sparsity(self) -> float:
        return 1 - self.active / self.total if self.total else 0.0


def count_by_layer(model: nn.Module) -> dict[str, Count]:
    """For each weight matrix, by its name in `named_parameters()`."""
    counts = {path: Count(w.numel(), w.numel()) for path, w in maskable_weights(model).items()}
    for path, weight, mask in masked_weights(model):
        if path in counts:
            counts[path] = Count(int(mask.count_nonzero()), weight.numel())
    for path, layer in model.named_modules():
        if isinstance(layer, SparseLinear):
            counts[path] = Count(layer.edges.shape[1], layer.in_features * layer.out_features)
    return counts


def count_weights(model: nn.Module) -> Count:
    counts = count_by_layer(model).values()
    return Count(sum(count.active for count in counts), sum(count.total for count in counts))
