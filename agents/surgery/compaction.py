"""Finds the hidden units that masks have cut off, and drops them without changing the outputs.

A unit is disconnected if no path leads from it to the outputs, or if none leads to it from the
observation. The second kind is constant, and moves into the bias of the next layer. A memory's unit
is never constant, since its state builds up over time even with no input.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..masks.apply import Model
from ..masks.layers import mask_of, masked_weight
from ..networks.cells import UnitwiseCell
from ..networks.network import Network
from .chain import (
    CONVOLUTIONS,
    HiddenLayer,
    KeptState,
    hidden_layers,
    kept_state,
    layer_spec,
    network_of,
)
from .cuts import Cut, as_optimizers, check_cuts, commit_cuts


class _Constants(NamedTuple):
    where: Tensor
    values: Tensor


def compact(actor: Model, *, optimizers: Iterable[Optimizer] = ()) -> Model:
    """Drop the disconnected units of a built-in actor or critic in place, and return it.

    Its outputs stay the same, up to rounding. Each layer keeps at least one unit.
    """
    network = network_of(actor)
    if network is None:
        raise TypeError(
            f"compact takes what make_actor or make_critic builds, not a {type(actor).__name__}"
        )
    compact_network(network, optimizers=optimizers)
    return actor


@torch.no_grad()
def compact_network(
    network: Network, *, optimizers: Iterable[Optimizer] = (), keep_state: bool = False
) -> KeptState:
    """With `keep_state`, a memory keeps all its units, and so does whatever they read."""
    optimizers = as_optimizers(optimizers)
    layers = list(hidden_layers(network).values())
    constants = _constants(layers)
    keeps, cuts, shifts = _connected(layers, constants, keep_state), [], []
    for hidden, keep, constant in zip(layers, keeps, constants, strict=True):
        keep[0] |= ~keep.any()
        cuts += hidden.cuts(keep.cpu())
        if (bias := _unmasked_bias(hidden)) is not None:
            shifts.append((bias, _preactivation(hidden, constant.values * ~keep)))
    check_cuts(network, cuts, optimizers)
    for bias, shift in shifts if cuts else []:
        bias += shift
    commit_cuts(network, cuts, optimizers)
    return kept_state(cuts)


@torch.no_grad()
def drop_unread_inputs(network: Network) -> Tensor | None:
    """Cut the columns that the first layer masks whole, and return the others. None if none goes.

    The caller must then hand that layer only those columns of the flattened observation.
    """
    layer = next(each for each in network.layers if not isinstance(each, nn.Flatten | nn.Identity))
    spec = layer_spec(layer) if isinstance(layer, nn.Linear | UnitwiseCell) else None
    if not (spec and spec.inputs and spec.inputs.size == math.prod(network.observation_shape)):
        return None
    keep = _active(layer, spec.inputs.axes[0].name).any(0)
    keep[0] |= ~keep.any()
    if keep.all():
        return None
    commit_cuts(network, [Cut(spec.inputs, keep.cpu())], ())
    return keep.nonzero()[:, 0]


@torch.no_grad()
def count_disconnected(network: Network) -> int:
    layers = list(hidden_layers(network).values())
    return sum(int((~keep).sum()) for keep in _connected(layers, _constants(layers)))


def _constants(layers: Sequence[HiddenLayer]) -> list[_Constants]:
    """In each layer, the constant units that the next can absorb. All other values are zero."""
    found: list[_Constants] = []
    for place, hidden in enumerate(layers):
        layer = hidden.units.layer
        values = next(layer.parameters()).new_zeros(hidden.units.size)
        where = torch.zeros_like(values, dtype=torch.bool)
        if not isinstance(layer, UnitwiseCell):
            active = _active(layer, "weight")
            if (bias := masked_weight(layer, "bias")) is not None:
                values = values + bias
            if place and (before := layers[place - 1]).consumers.layer is layer:
                active = active & ~before.spread(found[-1].where)
                values = values + _preactivation(before, found[-1].values)
            values, where = hidden.activation(values), ~active.any(1)
            if _unmasked_bias(hidden) is None:
                where &= values == 0
        found.append(_Constants(where, torch.where(where, values, 0.0)))
    return found


def _connected(
    layers: Sequence[HiddenLayer], constants: Sequence[_Constants], keep_state: bool = False
) -> list[Tensor]:
    """In each layer, the units that vary and that reach the outputs."""
    found: list[Tensor] = []
    needed_rows: dict[nn.Module, Tensor] = {}
    for hidden, constant in zip(reversed(layers), reversed(constants), strict=True):
        layer, consumer = hidden.units.layer, hidden.consumers.layer
        active = _active(consumer, hidden.consumers.axes[0].name)
        if consumer in needed_rows:
            active = active[needed_rows[consumer]]
        keep = active.any(0).view(hidden.units.size, -1).any(1) & ~constant.where
        needed_rows[layer] = keep
        if isinstance(layer, UnitwiseCell):
            keep, needed_rows[layer] = _needed_in_cell(layer, keep | keep_state)
        found.append(keep)
    return found[::-1]


def _needed_in_cell(cell: UnitwiseCell, needed: Tensor) -> tuple[Tensor, Tensor]:
    """The units on which the outputs `needed` depend at any depth, and the first depth's rows."""
    anywhere, rows = needed.clone(), needed.repeat(cell.gates)
    for depth in reversed(range(cell.num_layers)):
        if cell.feedback:
            recurrent = _active(cell, f"weight_hh_l{depth}")
            while not (wider := needed | recurrent[needed.repeat(cell.gates)].any(0)).equal(needed):
                needed = wider
        anywhere |= needed
        rows = needed.repeat(cell.gates)
        needed = _active(cell, f"weight_ih_l{depth}")[rows].any(0)
    return anywhere, rows


def _active(layer: nn.Module, name: str) -> Tensor:
    """[outputs, inputs]: whether any weight joins the two."""
    mask = mask_of(layer, name)
    if mask is None:
        mask = torch.ones_like(layer.get_parameter(name), dtype=torch.bool)
    return mask.reshape(*mask.shape[:2], -1).any(2)


def _preactivation(hidden: HiddenLayer, values: Tensor) -> Tensor:
    """What units that hold `values` add to each output of the next layer."""
    weight = masked_weight(hidden.consumers.layer, hidden.consumers.axes[0].name)
    return weight.reshape(*weight.shape[:2], -1).sum(2) @ hidden.spread(values)


def _unmasked_bias(hidden: HiddenLayer) -> Tensor | None:
    """The bias of the next layer, if it can stand in for a constant input."""
    layer = hidden.consumers.layer
    if isinstance(layer, CONVOLUTIONS) and layer.padding_mode == "zeros" and any(layer.padding):
        return None  # the ends see less of the constant than the middle does
    name = "bias_ih_l0" if isinstance(layer, UnitwiseCell) else "bias"
    mask = mask_of(layer, name)
    return getattr(layer, name) if mask is None or mask.all() else None
