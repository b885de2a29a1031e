"""A trained actor on disk: its architecture as plain data, its weights and the return scale."""

from typing import Any

import torch
from torch import nn

from ...agents.algorithms.agent import Agent
from ...agents.connectome import layers as _connectome_layers  # noqa: F401  (registers its layers)
from ...agents.masks.weights import plain_name
from ...agents.networks import modes
from ...agents.networks.blueprint import check_outline, describe_actor, outline, rebuild_actor
from ...agents.networks.modules import SCALED_KEY
from ...agents.storage import read_state
from ...agents.surgery import resize_to
from ...agents.surgery.format_1 import read_as_format_1
from ...envs.registry import resolve_device
from .folder import POLICY, StrPath
from .pretrained import located

SINCE_FORMAT_1 = (".floor", SCALED_KEY)  # their modules know what it means to lack them


def policy_state(agent: Agent) -> dict[str, Any]:
    return {
        "blueprint": describe_actor(agent.actor),
        "outline": outline(agent.actor),
        "weights": agent.actor.state_dict(),
        "return_scale": float(agent.return_scale),
    }


def read_policy_state(path: StrPath) -> dict[str, Any]:
    file = located(path)
    file = file / POLICY if file.is_dir() else file
    if not file.is_file():
        raise FileNotFoundError(f"{path} holds no policy: give a run's folder or its {POLICY}")
    return read_state(file, "policy", "checkpoint")["policy"]


def load_policy(
    path: StrPath, *, device: torch.device | str = "cpu", into: nn.Module | None = None
) -> Any:
    """The actor in a run's folder, a policy file or a checkpoint, as a TensorDictModule.

    "pretrained:NAME" is the one that comes with the package for the task of that name.

    No code is stored, so an actor with modules of your own is loaded `into` a new one built the
    same way. Its layers shrink and gain masks as needed.
    """
    device, saved = resolve_device(device), read_policy_state(path)
    weights = saved["weights"]
    if into is not None:
        if saved["blueprint"] and "entries" not in saved["blueprint"]:
            read_as_format_1(into, weights)
        own, stored = ({*map(plain_name, each)} for each in (into.state_dict(), weights))
        lacking = {key for key in own - stored if not key.endswith(SINCE_FORMAT_1)}
        differing = sorted(key for key in lacking | stored - own if not key.endswith("_mask"))
        if differing:
            raise ValueError(f"{path} holds another kind of actor: only one has {differing[0]!r}")
        check_outline(into, saved.get("outline"), "actor")
        resize_to(into, weights).load_state_dict(weights)
        modes.hold_still(into)
        return into.to(device)
    if saved["blueprint"] is None:
        raise ValueError(
            f"the actor in {path} has modules of your own: build it again and pass it as into="
        )
    return rebuild_actor(saved["blueprint"], weights).to(device)
