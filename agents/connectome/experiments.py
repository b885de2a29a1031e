"""Lesions of a connectome actor, and recordings of its neurons."""

import copy
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..networks.network import Network
from ..networks.recurrent import HIDDEN_KEY
from .layers import ACTIVATIONS, Circuit, Population, Roster
from .wiring import TYPE_FIELDS, Neurons, find_neurons, first_known

Policy = TypeVar("Policy", bound=nn.Module)


class Activity(NamedTuple):
    """`rates[..., i]` belongs to the neuron `ids[i]`, whose type is `types[i]`."""

    ids: np.ndarray
    types: np.ndarray
    rates: Tensor


def lesion(policy: Policy, neurons: Neurons) -> Policy:
    """A copy of `policy` in which `neurons`, chosen by id or type, have a rate of zero."""
    return _silenced(policy, _find(policy, neurons))


def random_lesion(
    policy: Policy, like: Neurons, *, among: Neurons | None = None, seed: int = 0
) -> Policy:
    """A copy that loses as many neurons as `lesion(policy, like)` does, drawn at random.

    They come from `among`, by default all of the actor's neurons, and may include some of `like`.
    """
    alive = _alive(policy)
    size = int(alive[_find(policy, like)].sum())
    pool = _find(policy, among)
    pool = pool[alive[pool]]
    if size > len(pool):
        raise ValueError(f"{size} neurons cannot be drawn from the {len(pool)} of {among!r}")
    return _silenced(policy, np.random.default_rng(seed).choice(pool, size, replace=False))


def lesioned_ids(policy: nn.Module) -> np.ndarray:
    return _network_and_roster(policy)[1].ids[~_alive(policy)]


@torch.no_grad()
def record_activity(
    policy: nn.Module, rollout: TensorDictBase, *, neurons: Neurons | None = None
) -> Activity:
    """The rates [..., time, neuron] that `policy` has as it sees the observations of `rollout`.

    The rollout's last axis is time. Memory starts from the rollout's first stored state, or from
    zero, and is cleared where an episode starts.
    """
    network, roster = _network_and_roster(policy)
    device = next(network.parameters()).device
    chosen = _find(policy, neurons)
    observations = rollout["observation"]
    if not rollout.ndim or observations.shape[rollout.ndim :] != network.observation_shape:
        raise ValueError(
            f"the rollout needs a time axis and observations of shape {network.observation_shape}"
        )
    flat = rollout.reshape(-1, rollout.shape[-1])
    state = network.initial_state(len(flat))
    if state and HIDDEN_KEY in flat:
        state = {HIDDEN_KEY: flat[HIDDEN_KEY][:, 0].to(state[HIDDEN_KEY])}
    keep = ~_episode_starts(flat).to(device)

    outputs: list[Tensor] = []
    rates, columns = [], torch.as_tensor(chosen, device=device)
    with ExitStack() as hooks:
        for layer in [] if state else [network.layers[i] for i in _activations(network)]:
            hooks.enter_context(layer.register_forward_hook(lambda *call: outputs.append(call[2])))
        for t, observation in enumerate(flat["observation"].to(device).unbind(1)):
            _, state = network(observation[None], state, keep[None, :, t])
            rates.append(torch.cat(outputs or [state[HIDDEN_KEY]], -1)[:, columns])
            outputs.clear()
    types = first_known(map(roster.annotations.get, TYPE_FIELDS), len(roster.ids))
    stacked = torch.stack(rates, 1).reshape(*rollout.shape, len(chosen))
    return Activity(roster.ids[chosen], types[chosen], stacked)


def _episode_starts(rollout: TensorDictBase) -> Tensor:
    starts = torch.zeros(rollout.shape, dtype=torch.bool, device=rollout["observation"].device)
    if (is_init := rollout.get("is_init", None)) is not None:
        starts |= is_init.reshape(starts.shape)
    elif (done := rollout.get(("next", "done"), None)) is not None:
        starts[:, 1:] = done.reshape(starts.shape)[:, :-1]
    return starts


def _network_and_roster(policy: nn.Module) -> tuple[Network, Roster]:
    for module in policy.modules():
        if isinstance(module, Network) and isinstance(roster := module.layers[0], Roster):
            _check_sizes(module, roster)
            return module, roster
    raise ValueError("this policy has no named neurons: it was not made by make_connectome_actor")


def _check_sizes(network: Network, roster: Roster) -> None:
    for index, size in zip(_activations(network), roster.sizes, strict=True):
        before = network.layers[index - 1]
        if not isinstance(network.layers[index], Circuit) and before.out_features != size:
            raise ValueError("units have been removed from this actor, so its ids no longer apply")


def _find(policy: nn.Module, neurons: Neurons | None) -> np.ndarray:
    _, roster = _network_and_roster(policy)
    if neurons is None:
        return np.arange(len(roster.ids))
    return find_neurons(roster.ids, roster.annotations, neurons)


def _activations(network: Network) -> list[int]:
    """The layers whose units are neurons, one for each of the roster's populations."""
    kinds = (*ACTIVATIONS.values(), Population, Circuit)
    return [index for index, layer in enumerate(network.layers) if isinstance(layer, kinds)]


def _population(layer: nn.Module, size: int) -> Population:
    """The layer's own `Population`, or a new one that does what the plain activation does."""
    if isinstance(layer, Circuit | Population):
        return layer.population if isinstance(layer, Circuit) else layer
    return Population(size, next(name for name, kind in ACTIVATIONS.items() if type(layer) is kind))


def _alive(policy: nn.Module) -> np.ndarray:
    network, roster = _network_and_roster(policy)
    places = zip(_activations(network), roster.sizes, strict=True)
    return torch.cat([_population(network.layers[i], n).alive.cpu() for i, n in places]).numpy()


def _silenced(policy: Policy, positions: np.ndarray) -> Policy:
    policy = copy.deepcopy(policy)
    network, roster = _network_and_roster(policy)
    alive = _alive(policy)
    alive[positions] = False
    parts = torch.as_tensor(alive, device=next(network.parameters()).device).split(roster.sizes)
    for index, part in zip(_activations(network), parts, strict=True):
        population = _population(network.layers[index], len(part))
        population.alive = part.clone()
        if not isinstance(network.layers[index], Circuit) and not part.all():
            network.layers[index] = population
    return policy
