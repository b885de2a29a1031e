"""Generalised advantage estimation, and the critic's values that go into it."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ..backends.cpu.launch import compiled_for, kernel
from ..networks.linearization import Linearization
from ..networks.modules import VALUE_KEY
from ..networks.recurrent import State
from ..networks.stages import LSTMStage
from .rollout import (
    Steps,
    is_built_in,
    is_recurrent,
    network_inputs,
    next_key,
    state_keys,
    values,
    weighted_mean,
)


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    trace: Tensor | float,
) -> Tensor:
    """A_t = δ_t + γ λ A_{t+1}, with δ_t = r_t + γ V(s'_t) − V(s_t) (Schulman et al. 2016).

    All tensors are [time, env], and `trace` is λ. A termination is worth 0, while a time limit
    bootstraps from `next_value`, the value of its true last observation. The sum stops at both.
    """
    if not reward.shape == value.shape == next_value.shape == terminated.shape == done.shape:
        raise ValueError("rewards, values and flags must all have the same shape, [time, env]")
    result = (reward + gamma * torch.where(terminated, 0.0, next_value) - value).contiguous()
    decay = (~done).to(result.dtype) * (gamma * trace)
    if compiled_for(result):
        _accumulate_backwards(result.numpy(), decay.contiguous().numpy())
        return result
    for t in reversed(range(len(result) - 1)):
        result[t].addcmul_(decay[t], result[t + 1])
    return result


@kernel
def _accumulate_backwards(result: Any, decay: Any) -> None:
    for t in range(len(result) - 2, -1, -1):
        for env in range(result.shape[1]):
            result[t, env] += decay[t, env] * result[t + 1, env]


def standardised(advantage: Tensor, weight: Tensor) -> Tensor:
    centred = advantage - weighted_mean(advantage, weight)
    return centred / (weighted_mean(centred.square(), weight).sqrt() + 1e-8)


@torch.no_grad()
def critic_values(critic: Any, steps: Steps) -> tuple[Tensor, Tensor, State]:
    """V of each observation and of the one that followed it, and the critic's last state.

    The critic runs here, once over the whole batch, and never while collecting.
    """
    if is_built_in(critic):
        return _built_in_values(critic, steps)
    if is_recurrent(critic):
        return _stepwise_values(critic, steps)
    if missing := [key for key in critic.in_keys if next_key(key) not in steps]:
        raise ValueError(
            f"the critic reads {missing[0]!r}, which the env does not give. Pass a critic that "
            "starts from the observation, such as get_value_operator() and not get_value_head()"
        )
    following = {key: steps[next_key(key)] for key in critic.in_keys}
    return values(critic, steps), values(critic, {**steps, **following}), {}


def _built_in_values(critic: Any, steps: Steps) -> tuple[Tensor, Tensor, State]:
    network = Linearization(critic.network, differentiable=False)
    value = network(*network_inputs(critic, steps)).squeeze(-1)
    last_state = {f"critic_{key}": state for key, state in network.state.items()}
    # Within an episode, the next value is the next step's. Looking for the exceptions would make
    # a GPU wait, so there every step is treated as one.
    if value.is_cpu:
        exceptions = steps["done"] & ~steps["terminated"]
        exceptions[-1] = True
        time, env = exceptions.nonzero().unbind(1)
    else:
        index = torch.arange(value.numel(), device=value.device)
        time, env = index // value.shape[1], index % value.shape[1]
    memory = [stage for stage in network.stages if isinstance(stage, LSTMStage)]
    state = memory[0].state_after(time, env) if memory else {}
    next_value = value.roll(-1, 0)
    next_value[time, env] = network.step(steps["next", "observation"][time, env], state)[:, 0]
    return value, next_value, last_state


def _stepwise_values(critic: Any, steps: Steps) -> tuple[Tensor, Tensor, State]:
    """For a user's recurrent critic. Its states are left in `steps`, where training reads them."""
    carried = state_keys(critic)
    senses = [key for key in critic.in_keys if key not in carried]
    state = {key: steps[key][0] for key in carried if key in steps}
    value, next_value, states = [], [], []
    for t, keep in enumerate(steps["keep"]):
        state = {key: s * keep.view(-1, *[1] * (s.ndim - 1)) for key, s in state.items()}
        now = critic(TensorDict({**{key: steps[key][t] for key in senses}, **state}, keep.shape))
        after = {key: now[next_key(key)] for key in carried}
        states.append(state or {key: torch.zeros_like(s) for key, s in after.items()})
        following = {key: steps[next_key(key)][t] for key in senses}
        value.append(now[VALUE_KEY].reshape(-1))
        next_value.append(
            critic(TensorDict({**following, **after}, keep.shape))[VALUE_KEY].view(-1)
        )
        state = after
    steps.update({key: torch.stack([each[key] for each in states]) for key in carried})
    return torch.stack(value), torch.stack(next_value), state
