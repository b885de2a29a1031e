"""Acting with no TensorDict or distribution object at each step, from the same random draws."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

from ..networks import adapter
from ..networks.modules import LOG_PROB_KEY, Actor
from .check import Declined, FastPath, described, random_steps, randomised
from .cpu.layout import LARGEST, Layout, layout_of
from .cpu.stepping import ArrayStepper
from .guards import require_built_in, require_plain_torch
from .mirrored import NETWORKS

Entries = dict[Any, Any]
_OUTPUTS = "_outputs"
_LIMITS = f"the kernels take float32 on the CPU, in dense layers of up to {LARGEST:,} weights"


class Shortcut(NamedTuple):
    """What the in-process collector acts with. It holds until the weights next change."""

    act: Callable[[Entries, Entries], tuple[Entries, Entries]]
    complete: Callable[[Entries], Entries]
    on_arrays: bool
    compiled: Callable[..., Any] | None = None


class Acting(FastPath):
    """Compiled for a small network on the CPU. Any other built-in one is called directly."""

    mirrors = NETWORKS

    def __init__(self, actor: Any, now: Any = None) -> None:
        """`now` is a TensorDict of the env's entries, which only a user's actor needs."""
        weight = next(actor.parameters(), None)
        if weight is None or (now is None and type(actor) is not Actor):
            raise Declined
        self._actor, self._now, self.device = actor, now, weight.device
        require_plain_torch(self.device)
        self._layout: Layout | None = None
        try:
            self._layout = layout_of(actor, "actor", now)
        except Declined as declined:
            if type(actor) is not Actor:
                raise Declined(*declined.args or [_LIMITS]) from None
            require_built_in(actor, "actor", any_layers=True)
        self.key = self._layout.key if self._layout else described(actor)

    def run(self) -> Shortcut:
        actor, layout = self._actor, self._layout
        step = _direct(actor) if layout is None else ArrayStepper(actor, layout)
        key = actor.dist_sample_keys[0]

        def act(now: Entries, state: Entries) -> tuple[Entries, Entries]:
            action, outputs, state = step(now, state)
            return {**(action if type(action) is dict else {key: action}), _OUTPUTS: outputs}, state

        def compiled(*sizes: Any) -> Any:
            policy = step.compiled(*sizes)  # pyright: ignore[reportFunctionMemberAccess]
            if policy is not None:
                policy.written = {key: policy.actions, _OUTPUTS: policy.logits}
                policy.written |= {LOG_PROB_KEY: policy.log_probs} if type(actor) is Actor else {}
            return policy

        complete = partial(_from_outputs if type(actor) is Actor else _from_inputs, actor)
        can_compile = isinstance(step, ArrayStepper) and step.can_compile
        return Shortcut(act, complete, layout is not None, compiled if can_compile else None)

    def sample(self) -> tuple[Any, ...]:
        actor = randomised(copy.deepcopy(self._actor))
        return actor, random_steps(7, 1, actor, like=self._now)[:, 0].exclude("is_init")

    @torch.no_grad()
    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        actor, now = args
        keys = adapter.state_keys(actor)
        if result is None:
            with set_exploration_type(ExplorationType.RANDOM):
                written = actor(now)
            again = written
        else:
            given = {k: v.numpy() if result.on_arrays else v for k, v in now.items(True, True)}
            with torch.random.fork_rng([]):
                at_once = self._at_once(result, given)
            acted, state = result.act(given, {key: given[key] for key in keys})
            written, again = (
                _completed(result, given | each) for each in (acted, at_once or acted)
            )
            written, again = (each.update({"next": state}) for each in (written, again))
        wanted = [*actor[-1].in_keys, *actor[-1].out_keys, *map(adapter.next_key, keys)]
        found = {str(key): written[key] for key in wanted}
        return found | {f"{key} in a compiled rollout": again[key] for key in wanted}

    def _at_once(self, shortcut: Shortcut, given: Entries) -> Entries | None:
        """One step of its compiled form, if it has one."""
        if not (shortcut.compiled and self._layout and len(given) == 1):
            return None
        ((key, x),), choices = given.items(), self._layout.links[-1].shape[0]
        if (policy := shortcut.compiled(key, x.shape[-1], choices, len(x), 1)) is None:
            return None
        policy.function(policy.context, 0, (x := np.ascontiguousarray(x, np.float32)).ctypes.data)
        return {name: values[:, 0] for name, values in policy.written.items()}


def _completed(shortcut: Shortcut, step: Entries) -> Any:
    steps = {key: torch.as_tensor(value).unsqueeze(1) for key, value in step.items()}
    return TensorDict(shortcut.complete(steps), [7, 1])[:, 0]


def _direct(actor: Actor) -> Callable[[Entries, Entries], Any]:
    step, read, mask_key = actor.stepper(), actor.network.read, actor.head.mask_key
    return lambda now, state: step(read(now), state, now.get(mask_key))


def _from_outputs(actor: Actor, steps: Entries) -> Entries:
    if LOG_PROB_KEY in steps:
        return steps | actor.head.parameters(steps.pop(_OUTPUTS))
    actions = [steps[key] for key in actor.head.action_keys]
    action = actions[0] if len(actions) == 1 else tuple(actions)
    return steps | actor.policy_entries(steps.pop(_OUTPUTS), action)


def _from_inputs(actor: Any, steps: Entries) -> Entries:
    """One plain call on the whole batch gives whatever the user's modules write on the way."""
    shape, sampler = steps.pop(_OUTPUTS).shape[:2], actor[-1]
    written = adapter.outputs(actor, TensorDict({key: steps[key] for key in actor.in_keys}, shape))
    if sampler.return_log_prob:
        action = steps[sampler.dist_sample_keys[0]]
        written[sampler.log_prob_key] = sampler.get_dist(written).log_prob(action)
    return steps | dict(written.items(True, True))
