"""Runs any actor or critic on steps that were collected, so that no algorithm asks whose it is.

`steps` is a TensorDict of shape [env, time], or for a module without memory of any shape. It is
left unchanged. Keys come from the module.
"""

from contextlib import ExitStack
from functools import reduce
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictSequential
from torch import Tensor
from torch.distributions import Distribution, TransformedDistribution
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from ..seam import stage, using
from .joint import Joint, by_step
from .modules import LOG_PROB_KEY, VALUE_KEY, WHOLE_SEQUENCES, Actor, Critic
from .recurrent import State

FEATURES_KEY = "features"


def is_recurrent(module: Any) -> bool:
    return "is_init" in module.in_keys or bool(state_keys(module))


def next_key(key: Any) -> tuple[str, ...]:
    return ("next", *key) if isinstance(key, tuple) else ("next", key)


def state_keys(module: Any) -> list[Any]:
    """The inputs that a recurrent module also writes for its next step."""
    written = module.out_keys
    return [key for key in module.in_keys if next_key(key) in written]


def senses(module: Any) -> list[Any]:
    """The inputs that come from the env."""
    groups = [key[0] for key in module.out_keys if isinstance(key, tuple)]
    return [key for key in module.in_keys if key not in ("is_init", *state_keys(module), *groups)]


def action_of(actor: Any, steps: TensorDictBase) -> Any:
    """The actor's sample: a tensor, or a TensorDict if it has several entries."""
    keys = getattr(actor, "dist_sample_keys", None) or ["action"]
    if len(keys) == 1:
        return steps[keys[0]] if keys[0] in steps else steps["action"]
    return steps["action"] if all(key[0] == "action" for key in keys) else steps.select(*keys)


def distribution(actor: Any, steps: TensorDictBase) -> Distribution:
    """The actor's present distribution, whose batch shape is that of `steps`."""
    if _is_stock(actor) and (_goes_by_steps(actor) if is_recurrent(actor) else steps.ndim > 1):
        return _as_one(actor.build_dist_from_params(outputs(actor, steps)), steps)
    with using(), set_recurrent_mode(is_recurrent(actor)):
        return _as_one(actor.get_dist(_inputs(actor, steps)), steps)


def _is_stock(actor: Any) -> bool:
    return getattr(actor.get_dist, "__func__", None) is ProbabilisticTensorDictSequential.get_dist


def _as_one(found: Distribution, steps: TensorDictBase) -> Distribution:
    is_composite = isinstance(found, CompositeDistribution)
    return Joint(found, steps.shape) if is_composite else by_step(found, steps.ndim)


def log_prob(actor: Any, steps: TensorDictBase) -> Tensor:
    """Of the actions taken, under the actor as it is now."""
    return distribution(actor, steps).log_prob(action_of(actor, steps))


def collected_log_prob(actor: Any, steps: TensorDictBase) -> Tensor:
    """Of the actions taken, under the policy that took them."""
    if type(actor) is Actor and (own := steps.get(LOG_PROB_KEY, None)) is not None:
        return own if own.shape == steps.shape else own.reshape(*steps.shape, -1).sum(-1)
    keys = getattr(actor, "log_prob_keys", None) or [LOG_PROB_KEY]
    stored = [steps[key].reshape(*steps.shape, -1).sum(-1) for key in keys if key in steps]
    is_stored = len(stored) == len(keys)
    has_parameters = _is_stock(actor) and all(key in steps for key in actor[-1].in_keys)
    if has_parameters and not (is_stored and isinstance(actor, Actor)):
        then = _as_one(actor.build_dist_from_params(steps), steps)
        # A saturated tanh has lost the sample behind the stored figure. So both sides of a ratio
        # must find it from the action.
        factors = then.factors.values() if isinstance(then, Joint) else [then]
        if not is_stored or any(isinstance(each, TransformedDistribution) for each in factors):
            return then.log_prob(action_of(actor, steps))
    return reduce(torch.add, stored) if is_stored else log_prob(actor, steps)


def outputs(module: Any, steps: TensorDictBase) -> TensorDictBase:
    """All that it writes, short of sampling."""
    return _call(module, getattr(module, "get_dist_params", module), steps)


@stage("value")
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
        written = outputs(actor, steps)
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
    read = senses(critic)
    if missing := [key for key in read if next_key(key) not in rollout]:
        raise ValueError(
            f"the critic reads {missing[0]!r}, which the env does not give. Pass a critic that "
            "starts from its observations, such as TensorDictModule(module, in_keys, "
            "['state_value']), or get_value_operator() and not get_value_head()"
        )
    now, after = _through_time(critic, rollout, read, state)
    # Within an episode, the next value is the next step's. Looking for the exceptions would make
    # a GPU wait, so there every step is treated as one.
    if now.is_cpu:
        exceptions = (rollout["next", "done"] & ~rollout["next", "terminated"])[..., 0]
        exceptions[:, -1] = True
        env, time = exceptions.nonzero().unbind(1)
    else:
        index = torch.arange(now.numel(), device=now.device)
        env, time = index // now.shape[1], index % now.shape[1]
    ahead = {key: rollout[next_key(key)] for key in read} | after
    following = now.roll(-1, 1)
    following[env, time] = _step(critic, {k: v[env, time] for k, v in ahead.items()})[0]
    return now, following, {key: states[:, -1] for key, states in after.items()}


def _through_time(
    critic: Any, rollout: TensorDictBase, read: list[Any], state: State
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
            results.append(_step(critic, {key: rollout[key][:, t] for key in read} | now))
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
    if has_memory and _goes_by_steps(module):
        if WHOLE_SEQUENCES in inputs:
            return _unrolled(function, inputs, state_keys(module))
        has_memory = False  # each step starts from its stored state
    with using(), set_recurrent_mode(has_memory):
        if has_memory or steps.ndim == 1:
            return function(inputs)
        return function(inputs.reshape(-1)).reshape(steps.shape)


def _goes_by_steps(module: Any) -> bool:
    """Whether it has a memory of the user's own, which may know nothing of sequences."""
    if isinstance(module, Actor | Critic):
        return False
    parts = [m for m in module.modules() if isinstance(m, Actor | Critic | LSTMModule | GRUModule)]
    return bool({*state_keys(module)} - {key for part in parts for key in state_keys(part)})


def _unrolled(function: Any, inputs: TensorDictBase, keys: list[Any]) -> TensorDictBase:
    """One call a step, with the state and its gradient carried on. Episodes start as stored."""
    written: list[TensorDictBase] = []
    with using(), set_recurrent_mode(False):
        for step in inputs.unbind(1):
            starts: Any = step.pop(WHOLE_SEQUENCES)
            for key in keys if written else ():
                step[key] = cleared(written[-1][next_key(key)], starts) + cleared(
                    step[key], ~starts
                )
            written.append(function(step))
    return torch.stack(written, 1)  # pyright: ignore[reportArgumentType, reportReturnType]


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
