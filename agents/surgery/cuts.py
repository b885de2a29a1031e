"""Shrinks layers, with their masks, statistics and optimiser state."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..masks.layers import Masked, stored_weight
from ..optimizers import move_state
from .layer_specs import Units, holds

companions: Any = WeakIdKeyDictionary()
"""For a parameter, a tensor of its shape that loses the same units: a run's initial weights."""


class Cut(NamedTuple):
    """`keep` is a boolean CPU tensor with one entry for each of `units`."""

    units: Units
    keep: Tensor


def keep_mask(indices: Any, size: int, name: str) -> Tensor:
    """Which of `size` units stay when `indices` go, or a ValueError that says what is wrong."""
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    keep = torch.ones(size, dtype=torch.bool)
    for index in listed if isinstance(listed, Iterable) else [listed]:
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise ValueError(f"unit indices must be integers, but one is {index!r}")
        if not 0 <= index < size:
            raise ValueError(f"index {index} is out of range: {name!r} has units 0 to {size - 1}")
        if not keep[index]:
            raise ValueError(f"index {index} is given twice")
        keep[index] = False
    if not keep.any():
        raise ValueError(f"can't remove all {size} units of {name!r}: at least one must stay")
    return keep


def check_cuts(model: nn.Module, cuts: Sequence[Cut], optimizers: Sequence[Optimizer]) -> None:
    """Raise a ValueError for whatever would make `apply_cuts` go wrong."""
    owners = Counter(id(p) for layer in model.modules() for p in layer.parameters(recurse=False))
    affected = {id(stored_weight(units.layer, a.name)) for units, _ in cuts for a in units.axes}
    for path, parameter in model.named_parameters():
        if id(parameter) not in affected:
            continue
        if owners[id(parameter)] > 1:
            raise ValueError(f"{path!r} is shared between layers, so it can't be shrunk")
        for optimizer in optimizers:
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and value.ndim and value.shape != parameter.shape:
                    raise ValueError(
                        f"{type(optimizer).__name__} can't follow: its {key!r} for {path!r} "
                        "does not hold one value for each weight"
                    )


def as_optimizers(optimizers: Optimizer | Iterable[Optimizer]) -> list[Optimizer]:
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer in listed:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizers holds a {type(optimizer).__name__}, not an optimiser")
        if isinstance(optimizer, LBFGS):
            raise ValueError("LBFGS can't follow: it keeps one flat history for all parameters")
    return listed


def commit_cuts(model: nn.Module, cuts: Sequence[Cut], optimizers: Sequence[Optimizer]) -> None:
    """Check and apply `cuts`. All of the model's gradients go: they belong to the old model."""
    check_cuts(model, cuts, optimizers)
    if cuts:
        apply_cuts(cuts, optimizers)
        model.zero_grad()


@torch.no_grad()
def apply_cuts(cuts: Iterable[Cut], optimizers: Sequence[Optimizer] = ()) -> None:
    for units, keep in cuts:
        layer = units.layer
        for axis in units.axes:
            select = partial(_select, dim=axis.dim, keep=keep)
            for name in (axis.name, f"{axis.name}_mask"):
                if holds(layer, name):
                    _swap(layer, name, select, optimizers)
        for name in units.size_names:
            setattr(layer, name, int(keep.sum()))
        if isinstance(layer, nn.RNNBase):
            layer._init_flat_weights()
        if isinstance(layer, Masked):
            layer.pair_masks()


@torch.no_grad()
def silence(cuts: Iterable[Cut]) -> None:
    """Zero the weights that read the units which `cuts` would remove."""
    for units, keep in cuts:
        for name, dim, reads in units.axes:
            if reads:
                _swap(units.layer, name, partial(_zero_others, dim=dim, keep=keep), ())


def _select(tensor: Tensor, dim: int, keep: Tensor) -> Tensor:
    return tensor.index_select(dim, unit_places(keep, tensor, dim))


def _zero_others(tensor: Tensor, dim: int, keep: Tensor) -> Tensor:
    return tensor.index_fill(dim, unit_places(~keep, tensor, dim), 0)


def unit_places(flags: Tensor, tensor: Tensor, dim: int) -> Tensor:
    """The flagged units' places in each block along `dim`, such as the four gates of an LSTM."""
    return flags.repeat(tensor.shape[dim] // len(flags)).nonzero()[:, 0].to(tensor.device)


def _swap(
    layer: nn.Module, name: str, change: Callable[[Tensor], Tensor], optimizers: Sequence[Optimizer]
) -> None:
    old = stored_weight(layer, name)
    new = change(old)
    if isinstance(old, nn.Parameter):
        # A new Parameter, because a graph that is still alive remembers the shape of the old one.
        new = nn.Parameter(new, old.requires_grad)
        move_state(optimizers, old, new, change)
        if old in companions:
            companions[new] = change(companions[old])
    setattr(layer, name, new)
