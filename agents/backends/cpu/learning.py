"""All of PPO's learning from one rollout: advantages, epochs and the normalisers' statistics.

On a small batch, torch's calls around the epochs would take longer than the epochs do.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from tensordict import TensorDictBase

from ...algorithms.ppo import PPO
from ...networks.modules import VALUE_KEY, Critic
from ...networks.normalizer import Moments, Normalizer
from .. import guards, mirrored
from ..check import Declined, random_steps
from ..snapshot import remembered
from .epochs import PPOEpochs
from .flat import as_array, evaluator, input_rows, scaling_of
from .moments import InPlace, is_plain, merge
from .native import Bools, Doubles, Floats, address, routine

_COLUMNS = VALUE_KEY, "value_target", "advantage"


class PPOLearning(PPOEpochs):
    """It declines in silence, since the epochs then serve by themselves or say why not."""

    mirrors = ()
    _mirrors_in_silence = (*PPOEpochs.mirrors, "algorithms.advantages")

    def __init__(self, agent: Any, rollout: TensorDictBase) -> None:
        if type(agent) is not PPO or agent.lag or guards.replaced_methods(agent):
            raise Declined
        # Before the epochs' guards and arrays, which would otherwise be made twice.
        network = agent.critic.network if type(agent.critic) is Critic else None
        if network is not None and (network.state_shapes or guards.has_images(network)):
            raise Declined
        try:
            super().__init__(agent, rollout)
            mirrored.require_unchanged(self._mirrors_in_silence)
        except Declined:
            raise Declined from None
        critic, self._following = self._layouts[1], rollout.get("next")
        if type(agent._returns) is not Moments:
            raise Declined
        self._returns = remembered(agent._returns, _in_place)
        if any(entry.key not in self._following for entry in critic.entries):
            raise Declined

    def run(self) -> dict[str, float]:
        self._estimate()
        figures = super().run()
        normalizers = [layout.normalizer for layout in self._layouts]
        movers = [scaling_of(layout).moments for layout in self._layouts]
        is_own = not any(layout.origin or layout.branches for layout in self._layouts)
        pairs = zip(normalizers, movers, strict=True)
        if is_own and all(n is None or (type(n) is Normalizer and m) for n, m in pairs):
            moving = zip(movers, self._space.networks, strict=True)
            for mover, network in dict(zip(normalizers, moving, strict=True)).values():
                if mover is not None:  # a shared one moves once
                    mover.update(network.inputs)
        else:
            self._agent.update_normalizers(self._rollout)
        return figures

    def _estimate(self) -> None:
        agent, rollout, layout = self._agent, self._rollout, self._layouts[1]
        reward, terminated, done = map(self._following.get, ("reward", "terminated", "done"))
        if agent.normalize_returns and not agent._has_seen_rewards:
            agent._guess_scale(reward, done, agent.gae_lambda)
        shape = (*rollout.shape, 1)
        reward = as_array(reward, f32).reshape(shape)
        terminated, done = (as_array(each, np.bool_).reshape(shape) for each in (terminated, done))
        # Within an episode, the next value is the next step's.
        is_cut = done > terminated
        is_cut[:, -1] = True
        evaluate = evaluator(layout)
        value = evaluate(input_rows(agent.critic, layout, rollout)).reshape(shape)
        after = input_rows(agent.critic, layout, self._following)
        beyond = evaluate(after.compress(is_cut.ravel(), 0))
        target, advantage = np.empty(shape, f32), np.empty(shape, f32)
        floats = reward, value, beyond, self._weight, target, advantage
        flags = (address(each, np.bool_) for each in (terminated, done, is_cut))
        moves = agent.normalize_returns and "value_target" not in rollout
        settings = agent.gamma, agent.gae_lambda, *shape[:2], len(beyond), moves
        _advantages(*settings, *flags, *map(address, floats), *self._returns.addresses)
        for key, column in zip(_COLUMNS, (value, target, advantage), strict=True):
            rollout._set_str(key, torch.from_numpy(column), inplace=False, validated=True)

    @torch.no_grad()
    def sample(self) -> tuple[Any, ...]:
        agent, rollout = super().sample()
        agent._returns, agent._has_seen_rewards = copy.deepcopy(agent._returns), True
        agent._returns.update(3 * torch.randn(99) + 1)
        agent.normalize_returns, agent.gamma, agent.gae_lambda = True, 0.9, 0.8
        following = random_steps(20, 20, agent.critic, like=self._rollout)
        following["reward"], following["done"] = torch.randn(20, 20, 1), following["is_init"]
        following["terminated"] = following["done"] & (torch.rand(20, 20, 1) < 0.5)
        return agent, rollout.set("next", following).exclude(*_COLUMNS)

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        agent, rollout = args
        found = {**super().observe(result, *args), **{key: rollout[key] for key in _COLUMNS}}
        for name in ("actor", "critic", "_returns"):
            found |= dict(getattr(agent, name).named_buffers(name))
        return found


def _in_place(moments: Moments) -> InPlace:
    if not is_plain(moments) or guards.replaced_methods(moments):
        raise Declined
    return InPlace(moments)


@routine
def _advantages(
    gamma: float, trace: float, envs: int, steps: int, cuts: int, moves: int,
    terminated: Bools, done: Bools, is_cut: Bools,
    reward: Floats, value: Floats, beyond: Floats, weight: Floats, target: Floats, out: Floats,
    mean: Doubles, variance: Doubles, count: Doubles, scratch: Doubles,
) -> None:  # fmt: skip
    """`Agent.estimate_advantages`. `beyond` holds the value after each step that `is_cut`."""
    scale, frames = f32(max(math.sqrt(variance[0] + mean[0] * mean[0]), 1e-6)), envs * steps
    total, weights, discount, decay = 0.0, 0.0, f32(gamma), f32(gamma * trace)
    for env in range(envs - 1, -1, -1):
        advantage = f32(0)
        for at in range((env + 1) * steps - 1, env * steps - 1, -1):
            cuts -= is_cut[at]
            ahead = f32(0) if terminated[at] else beyond[cuts] if is_cut[at] else value[at + 1]
            error = reward[at] + discount * (ahead * scale) - value[at] * scale
            out[at] = advantage = error if done[at] else error + decay * advantage
            target[at] = value[at] * scale + advantage
            total, weights = total + weight[at] * advantage, weights + weight[at]
    if moves:
        merge(target, frames, 1, mean, variance, count, scratch)
    scale, weights = f32(max(math.sqrt(variance[0] + mean[0] * mean[0]), 1e-6)), max(weights, 1.0)
    centre, squares = f32(total / weights), 0.0
    for at in range(frames):
        out[at] -= centre
        squares += weight[at] * out[at] * out[at]
    spread = f32(math.sqrt(squares / weights) + 1e-8)
    for at in range(frames):
        target[at], out[at] = target[at] / scale, out[at] / spread
