"""Runs any actor or critic on steps that were collected, so that no algorithm asks whose it is.

`steps` is a TensorDict of shape [env, time], or for a module without memory of any shape. It is
left unchanged. Keys come from the module.
"""

from contextlib import ExitStack
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential
from torch import Tensor
from torch.distributions import Distribution, Independent
from torchrl.modules import set_recurrent_mode

from ..seam import using
from .modules import VALUE_KEY, WHOLE_SEQUENCES, Actor, Critic
from .recurrent import State

FEATURES_KEY = "features"


def is_recurrent(module: Any) -> bool:
    return "is_init" in module.in_keys


def next_key(key: Any) -> tuple[str, ...]:
    return ("next", *key) if isinstance(key, tuple) else ("next", key)


def state_keys(module: Any) -> list[Any]:
    """The inputs that a recurrent module also writes for its next step."""
    return [key for key in module.in_keys if next_key(key) in module.out_keys]


def distribution(actor: Any, steps: TensorDictBase) -> Distribution:
    """The actor's present distribution, whose batch shape is that of `steps`."""
    is_stock = (
        getattr(actor.get_dist, "__func__", None) is ProbabilisticTensorDictSequential.get_dist
    )
    if steps.ndim > 1 and is_stock and not is_recurrent(actor):
        result = actor.build_dist_from_params(_call(actor, actor.get_dist_params, steps))
    else:
        with using(), set_recurrent_mode(is_recurrent(actor)):
            result = actor.get_dist(_inputs(actor, steps))
    extra_axes = len(result.batch_shape) - steps.ndim
    return Independent(result, extra_axes, validate_args=False) if extra_axes else result


def log_prob(actor: Any, steps: TensorDictBase) -> Tensor:
    """Of the actions taken, under the actor as it is now."""
    return distribution(actor, steps).log_prob(steps["action"])


def value(critic: Any, steps: TensorDictBase) -> Tensor:
    """The critic's present outputs, with a last axis of 1."""
    return _call(critic, critic, steps)[VALUE_KEY].reshape(*steps.shape, 1)


def with_outputs(actor: Any, steps: TensorDictBase) -> TensorDictBase:
    """`steps`, with the actor's fresh outputs and its last hidden layer as `features`.

    Unless the actor writes them itself, the features are the input of its last linear layer.
    """
    layers, inputs = [m for m in actor.modules() if hasattr(m, "in_features")], []
    with ExitStack() as hooks:
        for layer in layers[-1:] if isinstance(actor, Actor) else layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: inputs.extend(x[:1])))
        written = _call(actor, getattr(actor, "get_dist_params", actor), steps)
    fresh = written.select(*actor.out_keys, strict=False).exclude("next", *actor.in_keys)
    if inputs and FEATURES_KEY not in fresh and inputs[-1].shape[:-1].numel() == steps.numel():
        features = inputs[-1]
        if isinstance(actor, Actor) and is_recurrent(actor):  # its rows go by time first
            features = features.unflatten(0, steps.shape[::-1]).transpose(0, 1)
        fresh[FEATURES_KEY] = features.reshape(*steps.shape, -1)
    return steps.copy().update(fresh)


@torch.no_grad()
def bootstrap(critic: Any, rollout: TensorDictBase, state: State) -> tuple[Tensor, Tensor, State]:
    """V of each observation and of the one that followed it, and the critic's last state.

    No collector runs the critic. So a recurrent one starts from `state`, and the state before each
    step is left in `rollout`, where training reads it.
    """
    carried = state_keys(critic)
    senses = [key for key in critic.in_keys if key not in carried and key != "is_init"]
    if missing := [key for key in senses if next_key(key) not in rollout]:
        raise ValueError(
            f"the critic reads {missing[0]!r}, which the env does not give. Pass a critic that "
            "starts from the observation, such as get_value_operator() and not get_value_head()"
        )
    now, after = _through_time(critic, rollout, senses, state)
    # Within an episode, the next value is the next step's. Looking for the exceptions would make
    # a GPU wait, so there every step is treated as one.
    if now.is_cpu:
        exceptions = (rollout["next", "done"] & ~rollout["next", "terminated"])[..., 0]
        exceptions[:, -1] = True
        env, time = exceptions.nonzero().unbind(1)
    else:
        index = torch.arange(now.numel(), device=now.device)
        env, time = index // now.shape[1], index % now.shape[1]
    ahead = {key: rollout[next_key(key)] for key in senses} | after
    following = now.roll(-1, 1)
    following[env, time] = _step(critic, {k: v[env, time] for k, v in ahead.items()})[0]
    return now, following, {key: states[:, -1] for key, states in after.items()}


def _through_time(
    critic: Any, rollout: TensorDictBase, senses: list[Any], state: State
) -> tuple[Tensor, State]:
    """The critic's values, and its state after each step."""
    if not is_recurrent(critic):
        return value(critic, rollout), {}
    keys, starts = state_keys(critic), rollout["is_init"]
    state = {key: first for key, first in state.items() if len(first) == len(rollout)}
    state |= {key: rollout[key][:, 0] for key in keys if key in rollout}
    if isinstance(critic, Critic):
        for key, zeros in critic.initial_state(len(rollout)).items():
            if state.setdefault(key, zeros).shape != zeros.shape:
                state[key] = zeros
            rollout[key] = state[key].unsqueeze(1).expand(-1, rollout.shape[1], *zeros.shape[1:])
        written = _call(critic, critic, rollout)
        values, after = written[VALUE_KEY], {key: written[next_key(key)] for key in keys}
    else:  # TorchRL's recurrent modules give only the last state of a sequence
        results, now = [], state
        for t in range(rollout.shape[1]):
            now = {key: cleared(s, starts[:, t]) for key, s in now.items()}
            results.append(_step(critic, {key: rollout[key][:, t] for key in senses} | now))
            now = results[-1][1]
        values = torch.stack([each for each, _ in results], 1)
        after = {key: torch.stack([each[key] for _, each in results], 1) for key in keys}
    for key, states in after.items():
        before = states.roll(1, 1)
        before[:, 0] = state.get(key, 0.0)
        rollout[key] = cleared(before, starts)
    return values, after


def cleared(state: Tensor, where: Tensor) -> Tensor:
    """`where` has the batch axes of `state`, and a last one of 1."""
    return state * ~where.reshape(*where.shape, *[1] * (state.ndim - where.ndim))


def _step(critic: Any, entries: State) -> tuple[Tensor, State]:
    """One step for each row, with no episode starting."""
    rows, device = len(first := next(iter(entries.values()))), first.device
    entries = entries | {"is_init": torch.zeros(rows, 1, dtype=torch.bool, device=device)}
    with using(), set_recurrent_mode(False):
        written = critic(TensorDict(entries, [rows]))
    after = {key: written[next_key(key)] for key in state_keys(critic)}
    return written[VALUE_KEY].reshape(rows, 1), after


def _call(module: Any, function: Any, steps: TensorDictBase) -> TensorDictBase:
    """A module without memory gets one batch axis, as convolutions and batch norm need."""
    inputs, has_memory = _inputs(module, steps), is_recurrent(module)
    with using(), set_recurrent_mode(has_memory):
        if has_memory or steps.ndim == 1:
            return function(inputs)
        return function(inputs.reshape(-1)).reshape(steps.shape)


def _inputs(module: Any, steps: TensorDictBase) -> TensorDictBase:
    # A batch that says what state each step wrote may be in any order. A rollout is in order.
    written = [key for key in map(next_key, state_keys(module)) if key in steps]
    inputs = steps.select(*module.in_keys, *written, strict=False)
    if written or not is_recurrent(module):
        return inputs
    if steps.ndim != 2:
        raise ValueError(
            f"a module with memory takes whole sequences, [env, time], not {list(steps.shape)}"
        )
    return inputs.set(WHOLE_SEQUENCES, steps["is_init"])
