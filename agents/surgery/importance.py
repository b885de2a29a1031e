"""Scores the hidden units of a `Network` by how much the next layer would miss them."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..masks.layers import masked_weight
from ..networks.network import Network
from ..networks.recurrent import State
from .anatomy import Units
from .chain import Hidden, hidden_layers


@torch.no_grad()
def importance_by_magnitude(network: Network) -> dict[str, Tensor]:
    """For each hidden layer, ‖weights and bias into a unit‖ × ‖weights out of it‖."""
    return {
        name: _squares(hidden.units, reads=False).sqrt() * _outgoing_norm(hidden)
        for name, hidden in hidden_layers(network).items()
    }


@torch.no_grad()
def importance_by_activation(
    network: Network, observation: Tensor, state: State | None = None, keep: Tensor | None = None
) -> dict[str, Tensor]:
    """For each hidden layer, a unit's root-mean-square output × ‖weights out of it‖.

    The arguments are those of the network. An `observation` with no time axis is one step.
    """
    shape = network.observation_shape
    batch = observation.shape[: observation.ndim - len(shape)]
    if observation.shape[len(batch) :] != shape or len(batch) not in (1, 2) or not batch.numel():
        raise ValueError(
            f"observations must be [time, env] or [env] of shape {shape}, and at least one, "
            f"not {tuple(observation.shape)}"
        )
    scores = {}

    def scorer(name: str, hidden: Hidden) -> Callable[..., None]:
        def score(_: object, inputs: tuple[Tensor, ...]) -> None:
            outputs = inputs[0].reshape(batch.numel(), hidden.units.size, -1)
            scores[name] = outputs.square().mean((0, 2)).sqrt() * _outgoing_norm(hidden)

        return score

    hooks = [
        hidden.readers.layer.register_forward_pre_hook(scorer(name, hidden))
        for name, hidden in hidden_layers(network).items()
    ]
    try:
        network(observation if len(batch) == 2 else observation[None], state, keep)
    finally:
        for hook in hooks:
            hook.remove()
    if not all(score.isfinite().all() for score in scores.values()):
        raise ValueError("the units can't be ranked: the observations or weights are not finite")
    return scores


def _outgoing_norm(hidden: Hidden) -> Tensor:
    onward = _squares(hidden.readers, reads=True).view(hidden.units.size, -1).sum(1)
    return (onward + _squares(hidden.units, reads=True)).sqrt()


def _squares(units: Units, reads: bool) -> Tensor:
    """Each unit's sum of squared active weights, over those that read it or those that drive it."""
    total = next(units.layer.parameters()).new_zeros(units.size)
    for axis in units.axes:
        if axis.reads == reads:
            squares = masked_weight(units.layer, axis.name).square().movedim(axis.dim, -1)
            total += squares.reshape(-1, squares.shape[-1]).sum(0).view(-1, units.size).sum(0)
    return total
