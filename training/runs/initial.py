"""The weights with which a run began, kept so that a mask can be trained again from them."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...agents.algorithms.agent import Agent
from ...agents.masks.weights import plain_name
from ...agents.storage import encode_state, read_state
from ...agents.surgery.cuts import companions
from .folder import INITIAL, write_atomically
from .policy_file import policy_state

ROLES = ("actor", "critic")
ByLayer = dict[str, dict[str, Tensor]]  # by role, and then by name


class InitialWeights:
    """Their file is written once. Checkpoints hold what is left of layers that have lost units."""

    def __init__(self, run_folder: Path) -> None:
        self._path, self._shapes = run_folder / INITIAL, {}

    def save(self, agent: Agent, built: Mapping[str, Any] | None) -> None:
        """`built` holds the shapes that the networks had before they took another run's."""
        state = {role: by_plain_name(getattr(agent, role).state_dict()) for role in ROLES}
        stored = {"policy": policy_state(agent), "critic_weights": state["critic"]}
        stored |= {"returns": agent._returns.state_dict(), "built": built or shapes_of(agent)}
        write_atomically(self._path, encode_state("policy", stored))  # so that it loads as one
        self._follow(agent, state, {})

    def resume(self, agent: Agent, narrowed: ByLayer) -> None:
        if (state := read_initial(self._path.parent)) is not None:
            self._follow(agent, state, narrowed)

    def narrowed(self, agent: Agent) -> ByLayer:
        found: ByLayer = {role: {} for role in ROLES}
        for role, name, parameter in _parameters(agent):
            if parameter in companions and parameter.shape != self._shapes.get((role, name)):
                found[role][name] = companions[parameter]
        return found

    def _follow(self, agent: Agent, state: ByLayer, narrowed: ByLayer) -> None:
        for role, name, parameter in _parameters(agent):
            if (whole := state[role].get(name)) is not None:
                self._shapes[role, name] = whole.shape
                values = narrowed.get(role, {}).get(name, whole)
                if values.shape == parameter.shape:
                    companions[parameter] = values.to("cpu", copy=True)


def read_initial(run_folder: Path, is_needed: bool = False) -> dict[str, Any] | None:
    """None if the run has no such file, or a damaged one that is not needed."""
    if not (path := run_folder / INITIAL).exists():
        return None
    try:
        if "critic_weights" not in (state := read_state(path, "policy")):
            raise ValueError(f"{path} is a policy, and not a run's initial weights")
    except ValueError as error:
        if is_needed:
            raise
        logging.getLogger("sparsefly").warning("%s. Going on without it", error)
        return None
    return state | {
        "actor": by_plain_name(state["policy"]["weights"]),
        "critic": state["critic_weights"],
    }


def by_plain_name(state: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in state.items()}


def shapes_of(agent: Agent) -> dict[str, dict[str, list[int]]]:
    found: dict[str, dict[str, list[int]]] = {role: {} for role in ROLES}
    for role, name, parameter in _parameters(agent):
        found[role][name] = list(parameter.shape)
    return found


def _parameters(agent: Agent) -> Iterator[tuple[str, str, nn.Parameter]]:
    for role in ROLES:
        for name, parameter in getattr(agent, role).named_parameters(remove_duplicate=False):
            yield role, plain_name(name), parameter
