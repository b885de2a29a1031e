"""Counts a model's weights: all of them, masked or not, and each once. Biases don't count."""

from collections.abc import Callable, Collection, Iterator
from functools import reduce
from operator import is_, or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .apply import pruned_parameters
from .layers import Masked, mask_of, masked_weights
from .sparse_linear import SparseLinear
from .weights import weights_of


class Count(NamedTuple):
    active: int
    total: int

    @property
    def sparsity(self) -> float:
        return 1 - self.active / self.total if self.total else 0.0


def count_by_layer(model: nn.Module) -> dict[str, Count]:
    """For each weight matrix, by its name in `named_parameters()`."""
    counts, masked = {}, {target.weight: target for target in masked_weights(model)}
    for weight, places in weights_of(model).items():
        masks = masked[weight].masks.values() if weight in masked else ()
        # A shared weight is active wherever any layer uses it.
        is_dense = len(masks) < len(places)
        active = weight.numel() if is_dense else int(reduce(or_, masks).count_nonzero())
        counts[places[0].path] = Count(active, weight.numel())
    for path, mask in _masks_of_computed_weights(model):
        prefix, dot, name = path.rpartition(".")
        sources = f"{path}_", f"{prefix}{dot}parametrizations.{name}."
        counts = {key: count for key, count in counts.items() if not key.startswith(sources)}
        counts[path] = Count(int(mask.count_nonzero()), mask.numel())
    for path, layer in model.named_modules():
        if isinstance(layer, SparseLinear):
            counts[path] = Count(layer.edges.shape[1], layer.in_features * layer.out_features)
    return counts


def _masks_of_computed_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that torch's pruning left, or whose weights were reparametrised after masking."""
    found = pruned_parameters(model)
    for prefix, layer in model.named_modules():
        if isinstance(layer, Masked) and "weight" not in layer._parameters:
            found[f"{prefix}.weight".lstrip(".")] = layer, "weight"
    for path, (layer, name) in found.items():
        if (mask := mask_of(layer, name)) is not None and mask.ndim > 1:
            yield path, mask


def count_weights(model: nn.Module) -> Count:
    return _summed(count_by_layer(model).values())


def _summed(counts: Collection[Count]) -> Count:
    return Count(sum(count.active for count in counts), sum(count.total for count in counts))


class Census:
    """The counts of a model that is asked often. It counts again only after a change."""

    def __init__(self) -> None:
        self.layers: dict[str, Count] = {}
        self.total = Count(0, 0)
        self._model: nn.Module | None = None
        self._tables: list[dict[str, Any]] = []
        self._parts: list[Any] = []
        self._masks: list[Tensor] = []
        self._stamps: list[int] = []

    def update(self, model: nn.Module) -> bool:
        """Whether a layer, a parameter or a mask has been replaced, or a mask's count changed."""
        parts = self._read_tables()
        if (
            model is self._model
            and len(parts) == len(self._parts)
            and all(map(is_, parts, self._parts))
            and list(map(_stamp, self._masks)) == self._stamps
        ):
            return False
        self._tables = [t for m in model.modules() for t in (m._modules, m._parameters, m._buffers)]
        self._model, self._parts = model, self._read_tables()
        self._masks = [mask for name, mask in model.named_buffers() if name.endswith("_mask")]
        self._stamps = list(map(_stamp, self._masks))
        self.layers = count_by_layer(model)
        self.total = _summed(self.layers.values())
        return True

    def _read_tables(self) -> list[Any]:
        return [part for table in self._tables if table for part in table.values()]


def _stamp(mask: Tensor) -> int:
    """A write through `.data` leaves the version as it was, but to count would make a GPU wait."""
    if mask.is_cpu and mask.dtype is torch.bool:
        return int(np.count_nonzero(mask.numpy()))
    return 0 if mask.is_inference() else mask._version


@torch.no_grad()
def weights_that_leak(model: nn.Module, outputs: Callable[[], Tensor]) -> list[str]:
    """The parameters whose masked numbers change `outputs()`, which runs the model.

    Those numbers are nearly always zero, and then the model need not run.
    """
    suspects = [t for t in masked_weights(model) if (t.weight.bool() > t.mask).any()]
    devices = {target.weight.device for target in suspects if target.weight.is_cuda}

    def run() -> Tensor:
        with torch.random.fork_rng(devices, device_type="cuda"):
            return outputs()

    if not suspects:
        return []
    before, found = run(), []
    for target in suspects:
        stored = target.weight.clone()
        try:
            target.weight.masked_fill_(~target.mask, 0.0)
            if not torch.allclose(run(), before, 1e-4, 1e-6, equal_nan=True):
                found.append(target.path)
        finally:
            target.weight.copy_(stored)
    return found
