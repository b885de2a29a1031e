"""Decides whether a layer runs sparse, and keeps its pattern in step with its mask or edges."""

from collections.abc import Callable
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .sparse_autograd import is_unwrapped
from .sparse_pattern import Pattern
from .sparse_products import matrix_for

Execution = Literal["auto", "dense", "sparse"]

# Kept beside the layers, so that no copy, pickle or state dict carries one.
_patterns: WeakKeyDictionary[nn.Module, tuple[Any, Any, Pattern]] = WeakKeyDictionary()


def choose_pattern(
    layer: nn.Linear, weight: Tensor, mask: Tensor, rows: int, *, forced: bool
) -> Pattern | None:
    """The pattern of `mask`, or None where the dense product is faster or alone possible."""
    limit = _break_even_edges(layer.out_features, layer.in_features, rows)
    if not forced and (limit <= 0 or not mask.is_cpu):
        return None
    if not is_readable(mask) or torch.is_autocast_enabled("cpu" if mask.is_cpu else "cuda"):
        return None
    with torch._C._DisableFuncTorch():
        pattern = _current_pattern(layer, mask)
        if not forced:
            edges = np.count_nonzero(mask.numpy()) if pattern is None else pattern.edges
            if edges > limit or not matrix_for(weight).is_fast:
                return None
    return pattern or cached_pattern(layer, mask, Pattern.from_mask)


def _break_even_edges(outputs: int, inputs: int, rows: int) -> int:
    """The most active weights at which sparse still clearly wins, forward plus backward.

    Costs are in dense multiply-adds. They are constants, not timings, so that a run is repeatable.
    """
    dense = outputs * inputs * (rows + 24)  # masking the weights costs as much as 24 rows
    overhead = 8_000_000 + 24 * rows * (outputs + inputs)  # calls, and transposing the batch
    return (dense - overhead) // (3 * (rows + 32))


def is_readable(topology: Tensor) -> bool:
    """False for a tensor with no one content: a meta tensor, or a stack of masks under `vmap`."""
    return not topology.is_meta and is_unwrapped(topology)


def cached_pattern(
    layer: nn.Module, topology: Tensor, build: Callable[[Tensor], Pattern]
) -> Pattern:
    """`build(topology)`, made again only when the layer's mask or edge list has changed.

    Contents are compared, since a write through `.data` or from another process leaves no other
    trace.
    """
    # Inside torch.func every new tensor is a wrapper, with no memory to read or to keep.
    with torch._C._DisableFuncTorch():
        if (pattern := _current_pattern(layer, topology)) is None:
            copy = topology.clone(memory_format=torch.contiguous_format)
            pattern, contents = build(copy), bytearray(_bytes(copy)) if copy.is_cpu else copy
            _patterns[layer] = _kind(copy), contents, pattern
        return pattern


def _current_pattern(layer: nn.Module, topology: Tensor) -> Pattern | None:
    if (cached := _patterns.get(layer)) is None:
        return None
    kind, contents, pattern = cached
    if kind != _kind(topology):
        return None
    # A bytearray compares by memcmp, which is faster than NumPy, and far faster than torch.
    is_same = contents == _bytes(topology) if topology.is_cpu else contents.equal(topology)
    return pattern if is_same else None


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().numpy().data
