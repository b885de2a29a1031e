"""Scores the hidden units of a `Network` by how much the next layer would miss them."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from ..masks.layers import masked_weight
from ..networks.network import Network
from ..networks.recurrent import State
from .chain import HiddenLayer, hidden_layers
from .layer_specs import Units


@torch.no_grad()
def importance_by_magnitude(network: Network) -> dict[str, Tensor]:
    """For each hidden layer, ‖weights and bias into a unit‖ × ‖weights out of it‖."""
    return {
        name: _squared_norms(hidden.units, reads=False).sqrt() * _outgoing_norm(hidden)
        for name, hidden in hidden_layers(network).items()
    }


@torch.no_grad()
def importance_by_activation(
    network: Network, observation: Tensor, state: State | None = None, keep: Tensor | None = None
) -> dict[str, Tensor]:
    """For each hidden layer, a unit's root-mean-square output × ‖weights out of it‖.

    The arguments are those of the network. An `observation` with no time axis is one step.
    """
    if observation.ndim == len(network.observation_shape) + 1:
        observation = observation[None]
    if not (rows := observation.shape[:2].numel()):
        raise ValueError("the units can't be ranked without observations")
    scores = {}

    def score(name: str, hidden: HiddenLayer, _: object, inputs: tuple[Tensor, ...]) -> None:
        outputs = inputs[0].reshape(rows, hidden.units.size, -1)
        scores[name] = outputs.square().mean((0, 2)).sqrt() * _outgoing_norm(hidden)

    with ExitStack() as hooks:
        for name, hidden in hidden_layers(network).items():
            hook = partial(score, name, hidden)
            hooks.enter_context(hidden.consumers.layer.register_forward_pre_hook(hook))
        network(observation, state, keep)
    if not all(values.isfinite().all() for values in scores.values()):
        raise ValueError("the units can't be ranked: the observations or weights are not finite")
    return scores


def _outgoing_norm(hidden: HiddenLayer) -> Tensor:
    onward = _squared_norms(hidden.consumers, reads=True).view(hidden.units.size, -1).sum(1)
    return (onward + _squared_norms(hidden.units, reads=True)).sqrt()


def _squared_norms(units: Units, reads: bool) -> Tensor:
    """Each unit's sum of squared active weights, over those that read it or those that drive it."""
    total = next(units.layer.parameters()).new_zeros(units.size)
    for axis in units.axes:
        if axis.reads == reads:
            squares = masked_weight(units.layer, axis.name).square().movedim(axis.dim, -1)
            total += squares.reshape(-1, squares.shape[-1]).sum(0).view(-1, units.size).sum(0)
    return total
