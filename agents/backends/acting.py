"""Acting with no TensorDict or distribution object at each step, from the same random draws."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

from ..networks.modules import Actor
from .check import FastPath, random_steps, randomised, shapes
from .cpu.flat import layout_of
from .cpu.stepping import ArrayStepper
from .guards import require_built_in, require_plain_torch
from .mirrored import NETWORKS


class Acting(FastPath):
    """Compiled for a small network on the CPU. Any other built-in one is called directly."""

    mirrors = NETWORKS

    def __init__(self, actor: Actor) -> None:
        require_built_in(actor, "actor", any_layers=True)
        self._actor, self.device = actor, actor.network.like.device
        require_plain_torch(self.device)
        self._layout = layout_of(actor.network)
        self.key = actor.head.name, self._layout.key if self._layout else shapes(actor)

    def run(self) -> tuple[Callable[..., Any], bool]:
        """A stepper that holds until the weights next change, and whether it takes NumPy arrays."""
        if self._layout is None:
            return self._actor.stepper(), False
        return ArrayStepper(self._actor, self._layout), True

    def sample(self) -> tuple[Any, ...]:
        return (randomised(copy.deepcopy(self._actor)),)

    @torch.no_grad()
    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        (actor,) = args
        steps = random_steps(7, 1, actor)[:, 0].exclude("is_init")
        keys = actor.network.state_shapes
        if result is None:
            with set_exploration_type(ExplorationType.RANDOM):
                written = actor(steps)
        else:
            act, on_arrays = result
            given = {k: v.numpy() if on_arrays else v for k, v in steps.items()}
            action, outputs, state = act(given.pop("observation"), given)
            written = TensorDict({"action": action, "outputs": outputs, "next": state}, [7])
            written.update(actor.policy_entries(written["outputs"], written["action"]))
        named = {key: written[key] for key in ("action", "action_log_prob", *actor.head.keys)}
        return named | {key: written["next", key] for key in keys}
