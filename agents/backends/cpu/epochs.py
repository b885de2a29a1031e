"""Epochs of Adam steps on small networks, with no autograd or TensorDict between steps.

At a minibatch of 64, torch's calls cost several times what the arithmetic does. So the weights and
Adam's moments are copied into flat arrays, trained there by the kernels, and copied back.
"""

import copy
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Adam
from torchrl.objectives import LossModule

from ...algorithms.agent import Agent
from ...algorithms.losses import PPOLoss
from ...algorithms.rollout import minibatch_ends
from .. import guards
from ..check import Declined, FastPath, random_steps, randomised
from ..mirrored import NETWORKS
from .flat import as_array
from .launch import compiled_for
from .layout import layout_of
from .workspace import Workspace

_NUMBERS = {int, float, np.float32, np.float64}
_SHARED = (*NETWORKS, "algorithms.descent", "algorithms.losses", "algorithms.rollout")
_LOSS_HOOKS = len(LossModule()._forward_pre_hooks)  # TorchRL's own


class _Epochs(FastPath):
    """Serves an agent whose first optimiser trains the networks named in `roles`."""

    roles: tuple[str, ...]
    device = torch.device("cpu")

    def __init__(self, agent: Any, rollout: TensorDictBase) -> None:
        self._agent, self._rollout = agent, rollout
        target = rollout.get("value_target", None)
        if not compiled_for(rollout["next", "reward"] if target is None else target):
            raise Declined
        guards.require_plain_torch(self.device)
        self._models = [getattr(agent, role) for role in self.roles]
        pairs = zip(self._models, self.roles, strict=True)
        self._layouts = [layout_of(model, role, rollout) for model, role in pairs]
        # With Adam's step, so that a patch of it calls for a new proof.
        self.key = Adam.step, *(layout.key for layout in self._layouts)
        self._space = Workspace.of(self._layouts)
        guards.require_unwatched(self._space.parameters)
        guards.require_plain_adam(agent.optimizers, self._space.parameters)

    def sample(self) -> tuple[Any, ...]:
        agent, copies = copy.copy(self._agent), {}
        models = [randomised(copy.deepcopy(getattr(agent, role), copies)) for role in self.roles]
        vars(agent).update(zip(self.roles, models, strict=True))
        agent.optimizers = [adam := copy.deepcopy(agent.optimizers[0], copies)]
        for p in adam.param_groups[0]["params"]:
            moments = {"exp_avg": torch.randn_like(p) / 100, "exp_avg_sq": torch.rand_like(p) / 1e4}
            adam.state[p] = {"step": torch.tensor(3.0), **moments}
        # A larger eps keeps rounding out of the step of a weight whose gradient is near zero.
        adam.param_groups[0].update(lr=0.1, eps=0.01, weight_decay=0.1, decoupled_weight_decay=True)
        agent.epochs, agent.critic_epochs, agent.minibatch_size = 1, 1, 200  # several blocks
        steps = random_steps(20, 20, *models, like=self._rollout)
        return agent, steps.set("value_target", torch.randn(20, 20, 1))

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        found = dict(result) if isinstance(result, dict) else {"value_loss": result}
        adam = args[0].optimizers[0]
        for index, weight in enumerate(adam.param_groups[0]["params"]):
            named = {"gradient": weight.grad, "weight": weight, **adam.state[weight]}
            found |= {f"{name} of parameter {index}": value for name, value in named.items()}
        return found

    def _start(self, max_norm: float | None) -> None:
        self._space.start(self._agent.optimizers[0], self._models, self._rollout, max_norm)
        self._has_memory = any(layout.memory for layout in self._layouts)
        self._ends = minibatch_ends(self._rollout, self._agent.minibatch_size, self._has_memory)

    def _shuffled(self) -> tuple[np.ndarray, list[int]]:
        """The minibatches' frames, by their place in the rollout, and where each one ends."""
        order, ends = torch.randperm(self._ends[-1], device="cpu"), self._ends
        if not self._has_memory:
            return _by_time(*self._rollout.shape).take(order.numpy()), ends
        # The order is of envs, and a minibatch's rows go by time first.
        length = self._rollout.shape[1]
        by_time = np.split(order.numpy() * length + np.arange(length)[:, None], ends[:-1], 1)
        return np.concatenate(by_time, axis=None), [end * length for end in ends]

    def _column(self, key: str) -> np.ndarray:
        column = as_array(self._rollout[key], np.float32)
        if column.size != self._rollout.numel():  # the kernels check no bounds
            raise ValueError(f"{key!r} must be one number a step, not {column.shape[2:]}")
        return column


@lru_cache(4)
def _by_time(envs: int, length: int) -> np.ndarray:
    return np.arange(envs * length, dtype=np.int64).reshape(envs, length).T.ravel()


class CriticEpochs(_Epochs):
    mirrors, roles = (*_SHARED, "algorithms.trpo"), ("critic",)

    def run(self) -> Tensor:
        space = self._space
        self._start(None)
        space.samples.set(value_target=self._column("value_target"), value_weight=1.0)
        for _ in range(self._agent.critic_epochs):
            space.run_epoch(*self._shuffled())
        space.store()
        return torch.tensor(space.means()["value_loss"])


class PPOEpochs(_Epochs):
    mirrors, roles = (*_SHARED, "algorithms.agent", "algorithms.ppo"), ("actor", "critic")

    def __init__(self, agent: Any, rollout: TensorDictBase) -> None:
        super().__init__(agent, rollout)
        loss = agent.loss
        if change := guards.alteration(loss, (PPOLoss,), _LOSS_HOOKS):
            raise Declined(f"agent.loss {change}")
        if loss.actor is not agent.actor or loss.critic is not agent.critic:
            raise Declined("agent.loss has networks of its own")
        if {type(loss.clip), type(loss.entropy_weight), type(loss.value_weight)} - _NUMBERS:
            raise Declined("agent.loss has a setting that is not a plain number")
        if agent.penalties:
            raise Declined(f"it has penalties ({', '.join(map(str, agent.penalties))})")
        if getattr(agent.minibatches, "__func__", None) is not Agent.minibatches:
            raise Declined("the agent has minibatches of its own")
        self._family: Any = self._layouts[0].family
        self._action = rollout.get(self._family.action_key, None)
        self._action = rollout["action"] if self._action is None else self._action
        if not self._family.one_hot and self._action.is_floating_point() != self._family.is_real:
            raise Declined("the batch's actions are not of the actor's kind")

    @torch.no_grad()
    def sample(self) -> tuple[Any, ...]:
        agent, rollout = super().sample()
        agent.max_kl, agent.max_grad_norm = None, 0.5
        weights = {"entropy_weight": 0.1, "value_weight": 0.7}
        agent.loss = PPOLoss(agent.actor, agent.critic, clip=0.2, **weights)
        policy = agent.distribution(rollout)
        rollout["action"] = action = policy.sample()
        # Off by enough that ratios are clipped on both sides.
        rollout["action_log_prob"] = policy.log_prob(action) + 0.3 * torch.randn(20, 20)
        rollout["advantage"], rollout["forced"] = (
            torch.randn(20, 20, 1),
            torch.rand(20, 20, 1) < 0.2,
        )
        return agent, rollout

    def run(self) -> dict[str, float]:
        agent, loss, space = self._agent, self._agent.loss, self._space
        self._start(agent.max_grad_norm)
        weights = {"entropy_weight": loss.entropy_weight, "value_weight": loss.value_weight}
        space.samples.set(**self._taken(), **weights, clip=loss.clip)
        for epoch in range(agent.epochs):
            if epoch and agent.recompute_advantages:
                space.store()
                self._estimate()
            if not epoch or agent.recompute_advantages:
                space.samples.set(**{k: self._column(k) for k in ("value_target", "advantage")})
            if not space.run_epoch(*self._shuffled(), agent.max_kl):
                break
        space.store()
        means = space.means()
        return {
            "loss_objective": means["policy_loss"],
            "loss_entropy": -loss.entropy_weight * means["entropy"],
            "loss_critic": loss.value_weight * means["value_loss"],
            **means,
            "gradient_steps": space.steps,
        }

    def _estimate(self) -> None:
        self._agent._estimate(self._rollout)

    @cached_property
    def _weight(self) -> np.ndarray:
        """`policy_weight`."""
        if (forced := self._rollout.get("forced", None)) is None:
            return np.ones(self._rollout.shape, np.float32)
        return as_array(~forced, np.float32).reshape(self._rollout.shape)

    def _taken(self) -> dict[str, Any]:
        """The `Samples` that tell of the actions."""
        rollout, family, rows = self._rollout, self._family, self._rollout.numel()
        found: dict[str, Any] = {"old_log_prob": self._column("action_log_prob")}
        found["weight"] = self._weight
        outputs, action = self._space.networks[0].outputs, self._action
        action = action.argmax(-1) if family.one_hot else action
        wanted, given = outputs / 2 if family.is_real else 1, action.numel() // rows
        if given != wanted:  # the kernels check no bounds
            raise ValueError(f"the actor gives {wanted:g} actions, but the batch has {given}")
        if family.is_real:
            action, log_slope = family.undo(action.reshape(rows, -1))
            stretch = torch.as_tensor(log_slope, dtype=torch.float32).expand(action.shape).sum(-1)
            found |= {"action": as_array(action, np.float32), "stretch": as_array(stretch)}
            return found | {"is_squashed": family.is_squashed}
        choice = as_array(action, np.int64)
        if choice.view(np.uint64).max() >= outputs:
            raise ValueError("the batch holds an action that is not one of the actor's choices")
        if family.mask_key:
            found["valid"] = as_array(rollout[family.mask_key], np.bool_).reshape(rows, outputs)
        return found | {"choice": choice, "is_masked": bool(family.mask_key)}
