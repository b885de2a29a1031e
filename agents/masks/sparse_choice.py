"""Decides whether a layer runs sparse, and keeps its pattern in step with its mask or edges."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..kernels import launch
from ..kernels.sparse import same_bytes
from .sparse_pattern import Pattern
from .sparse_product import is_unwrapped

Execution = Literal["auto", "dense", "sparse"]

# Below this many weights there is too little to gain to be worth a look at the mask.
_SMALLEST = 2**15


def choose_pattern(layer: nn.Linear, mask: Tensor, rows: int, *, forced: bool) -> Pattern | None:
    """The pattern of `mask`, or None where the dense product is faster or alone possible."""
    if not forced and (mask.numel() < _SMALLEST or not launch.compiled_for(layer.weight)):
        return None
    if not is_readable(mask) or torch.is_autocast_enabled(mask.device.type):
        return None
    seen = snapshot(layer, mask, Pattern.from_mask)
    return seen.pattern if forced or _sparse_is_faster(*mask.shape, seen.nonzero, rows) else None


def _sparse_is_faster(outputs: int, inputs: int, edges: int, rows: int) -> bool:
    """Compares rough times of a forward and backward pass, in dense multiply-adds."""
    dense = outputs * inputs * (rows + 16)
    sparse = 2_000_000 + 3 * edges * (rows + 32) + 16 * rows * (outputs + inputs)
    return sparse < dense


def is_readable(topology: Tensor) -> bool:
    """False for a tensor with no one content: a meta tensor, or a stack of masks under `vmap`."""
    return not topology.is_meta and is_unwrapped(topology)


class Snapshot:
    """A private copy of a mask or an edge list, with what is worked out from it."""

    def __init__(self, topology: Tensor, build: Callable[[Tensor], Pattern]) -> None:
        self._topology, self._build = topology.clone(memory_format=torch.contiguous_format), build

    @cached_property
    def nonzero(self) -> int:
        return int(self._topology.count_nonzero())

    @cached_property
    def pattern(self) -> Pattern:
        with torch._C._DisableFuncTorch():
            return self._build(self._topology)

    def matches(self, topology: Tensor) -> bool:
        own = self._topology
        if (own.shape, own.dtype, own.device) != (topology.shape, topology.dtype, topology.device):
            return False
        return same_bytes(own, topology) if own.is_cpu and launch.enabled else own.equal(topology)


# Kept beside the layers, so that no copy, pickle or state dict carries one.
_snapshots: WeakKeyDictionary[nn.Module, Snapshot] = WeakKeyDictionary()


def snapshot(layer: nn.Module, topology: Tensor, build: Callable[[Tensor], Pattern]) -> Snapshot:
    """The layer's snapshot, taken anew if `topology` has changed.

    Contents are compared, since a write through `.data` or from another process leaves no other
    trace. `build` must not refer to the layer, which would then never be freed.
    """
    # Inside torch.func every new tensor is a wrapper, with no memory to read or to keep.
    with torch._C._DisableFuncTorch():
        seen = _snapshots.get(layer)
        if seen is None or not seen.matches(topology):
            seen = _snapshots[layer] = Snapshot(topology, build)
        return seen
