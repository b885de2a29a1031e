"""Epochs of Adam steps on small networks, with no autograd or TensorDict between steps.

At a minibatch of 64, torch's calls cost several times what the arithmetic does. So the weights and
Adam's moments are copied into flat arrays, trained there by the kernels, and copied back.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Adam
from torchrl.objectives import LossModule

from ...algorithms.losses import PPOLoss
from ...algorithms.rollout import policy_weight, shuffled
from ...networks import adapter
from ..check import Declined, FastPath, random_steps, shapes, twin
from ..guards import (
    alteration,
    require_built_in,
    require_plain_adam,
    require_plain_torch,
    require_unwatched,
)
from ..mirrored import NETWORKS
from .adam import adam_step, clip_norm
from .chain import joined, parted
from .clipped import clipped_gradient
from .flat import FlatNetwork, as_array, fits_arrays
from .launch import compiled_for

_MOMENTS = ("exp_avg", "exp_avg_sq")
_NUMBERS = {int, float, np.float32, np.float64}
_SHARED = (*NETWORKS, "algorithms.descent", "algorithms.losses", "algorithms.rollout")
_LOSS_HOOKS = len(LossModule()._forward_pre_hooks)  # TorchRL's own


class _Epochs(FastPath):
    """Serves an agent whose first optimiser trains the networks named in `roles`."""

    roles: tuple[str, ...]

    def __init__(self, agent: Any, rollout: TensorDictBase) -> None:
        self._agent, self._rollout, self.device = agent, rollout, agent.device
        models = [getattr(agent, role) for role in self.roles]
        if not compiled_for(rollout["value_target"]):
            raise Declined
        for role, model in zip(self.roles, models, strict=True):
            require_built_in(model, role)
        if not all(fits_arrays(model.network) for model in models):
            raise Declined
        require_plain_torch(self.device)
        self._networks = list(map(FlatNetwork, models))
        self._parameters: Any = [p for network in self._networks for p in network.parameters]
        require_unwatched(self._parameters)
        require_plain_adam(agent.optimizers[0], self._parameters)
        self._has_memory = any(map(adapter.is_recurrent, models))
        self.key = shapes(*models), Adam.step

    def sample(self) -> tuple[Any, ...]:
        agent = copy.copy(self._agent)
        names = (*self.roles, "optimizers", *(["loss"] if "actor" in self.roles else []))
        parts = {name: getattr(agent, name) for name in names} | {
            "optimizers": agent.optimizers[:1]
        }
        vars(agent).update(twin(parts, *(lambda p, role=role: p[role] for role in self.roles)))
        # A larger eps keeps rounding out of the step of a weight whose gradient is near zero.
        agent.optimizers[0].param_groups[0].update(lr=0.01, eps=1e-3, weight_decay=0.1)
        agent.optimizers[0].param_groups[0].update(decoupled_weight_decay=True)
        agent.optimizers[0].state.clear()
        agent.epochs, agent.critic_epochs, agent.minibatch_size = 1, 1, 50
        rollout = random_steps(10, 10, *(getattr(agent, role) for role in self.roles))
        return agent, rollout.set("value_target", torch.randn(10, 10, 1))

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        optimizer = args[0].optimizers[0]
        found = dict(result) if isinstance(result, dict) else {"value_loss": result}
        for index, p in enumerate(optimizer.param_groups[0]["params"]):
            found |= {f"gradient {index}": p.grad, f"weight {index}": p}
            found |= {f"{key} {index}": optimizer.state[p][key] for key in ("step", *_MOMENTS)}
        return found

    def _load(self) -> None:
        optimizer = self._agent.optimizers[0]
        group, self._states = (
            optimizer.param_groups[0],
            [optimizer.state[p] for p in self._parameters],
        )
        for parameter, state in zip(self._parameters, self._states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32)
                state.update({key: torch.zeros_like(parameter) for key in _MOMENTS})
        self._tensors = [self._parameters, *([s[key] for s in self._states] for key in _MOMENTS)]
        self._arrays = [joined(tensors) for tensors in self._tensors]
        self._gradient, self._step = np.zeros_like(self._arrays[0]), float(self._states[0]["step"])
        settings = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        self._settings, end = tuple(map(float, settings)), 0
        for network in self._networks:
            part = slice(end, end := end + sum(p.numel() for p in network.parameters))
            network.share(self._arrays[0][part], self._gradient[part])

    @torch.no_grad()
    def _store(self) -> None:
        for tensors, array in zip(self._tensors, self._arrays, strict=True):
            torch._foreach_copy_(tensors, parted(array, tensors))
        gradients = parted(self._gradient.copy(), self._parameters)
        for parameter, gradient, state in zip(
            self._parameters, gradients, self._states, strict=True
        ):
            parameter.grad = gradient
            state["step"].fill_(self._step)

    def _take_step(self, max_norm: float | None) -> float:
        norm = clip_norm(self._gradient, math.inf if max_norm is None else float(max_norm))
        self._step += 1
        adam_step(*self._arrays, self._gradient, self._step, *self._settings)
        return norm

    def _minibatches(self, *columns: np.ndarray) -> Iterator[list[Any]]:
        """Each minibatch's frames, by their place in the rollout, and its part of each column."""
        order, ends = shuffled(self._rollout, self._agent.minibatch_size, self._has_memory)
        parts = np.split(order.numpy(), ends[:-1])
        if self._has_memory:  # its rows go by time first
            length = self._rollout.shape[1]
            parts = [(envs * length + np.arange(length)[:, None]).ravel() for envs in parts]
        frames, end = np.concatenate(parts), 0
        mixed = [frames, *(column.take(frames, 0) for column in columns)]
        for part in parts:
            start, end = end, end + len(part)
            yield [column[start:end] for column in mixed]

    def _column(self, key: str) -> np.ndarray:
        return as_array(self._rollout[key].float().reshape(self._rollout.numel(), -1))


class CriticEpochs(_Epochs):
    mirrors, roles = (*_SHARED, "algorithms.trpo"), ("critic",)

    def run(self) -> Tensor:
        self._load()
        (critic,), losses = self._networks, []
        columns = critic.read(self._rollout), self._column("value_target")
        for _ in range(self._agent.critic_epochs):
            for frames, x, target in self._minibatches(*columns):
                losses.append(critic.regress(x, frames, target, 1.0))
                self._take_step(None)
        self._store()
        return torch.tensor(losses).mean()


class PPOEpochs(_Epochs):
    mirrors, roles = (*_SHARED, "algorithms.ppo"), ("actor", "critic")

    def __init__(self, agent: Any, rollout: TensorDictBase) -> None:
        super().__init__(agent, rollout)
        loss = agent.loss
        if not isinstance(loss, torch.nn.Module):
            raise Declined("agent.loss has been replaced")
        if change := alteration(loss, (PPOLoss,), _LOSS_HOOKS):
            raise Declined(f"agent.loss {change}")
        if loss.actor is not agent.actor or loss.critic is not agent.critic:
            raise Declined("agent.loss has networks of its own")
        if {type(loss.clip), type(loss.entropy_weight), type(loss.value_weight)} - _NUMBERS:
            raise Declined("agent.loss has a setting that is not a plain number")
        if agent.penalties:
            raise Declined(f"it has penalties ({', '.join(map(str, agent.penalties))})")
        if rollout["action"].is_floating_point() != (agent.actor.head.name == "gaussian"):
            raise Declined("the batch's actions are not of the actor's kind")
        self.key = self.key, agent.actor.head.name

    def sample(self) -> tuple[Any, ...]:
        agent, rollout = super().sample()
        agent.max_kl, agent.max_grad_norm, agent.loss.entropy_weight = None, 0.5, 0.1
        with torch.no_grad():
            policy = adapter.distribution(agent.actor, rollout)
            rollout["action"] = action = policy.sample()
            # Off by enough that ratios are clipped on both sides.
            rollout["action_log_prob"] = policy.log_prob(action) + 0.3 * torch.randn(10, 10)
        return agent, rollout.update(
            {"advantage": torch.randn(10, 10, 1), "forced": torch.rand(10, 10, 1) < 0.2}
        )

    def run(self) -> dict[str, float]:
        self._load()
        records, norms = [], []
        try:
            self._descend(records, norms)
        finally:
            self._store()
        loss = self._agent.loss
        policy_loss, entropy, kl, clip_fraction, value_loss = np.mean(records, 0).tolist()
        return {
            "loss_objective": policy_loss,
            "loss_entropy": -loss.entropy_weight * entropy,
            "loss_critic": loss.value_weight * value_loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": clip_fraction,
            "grad_norm": sum(norms) / len(norms),
            "gradient_steps": len(norms),
        }

    def _descend(self, records: list[Any], norms: list[float]) -> None:
        agent, loss, rollout, (actor, critic) = (
            self._agent,
            self._agent.loss,
            self._rollout,
            self._networks,
        )
        action = rollout["action"].flatten(0, 1)
        action = action.argmax(-1) if agent.actor.head.name == "one_hot" else action
        fixed = (
            actor.read(rollout),
            critic.read(rollout),
            as_array(action.reshape(len(action), -1)),
        )
        fixed += (
            self._column("action_log_prob")[:, 0],
            as_array(policy_weight(rollout).float().flatten()),
        )
        for epoch in range(agent.epochs):
            if epoch and agent.recompute_advantages:
                self._store()
                agent._estimate(rollout)
            estimated = self._column("advantage")[:, 0], self._column("value_target")
            for frames, x, critic_x, *samples, target in self._minibatches(*fixed, *estimated):
                d, statistics = clipped_gradient(
                    actor.forward(x, frames), *samples, loss.clip, loss.entropy_weight
                )
                is_past = agent.max_kl is not None and statistics[2] > agent.max_kl and norms
                if is_past:  # `.grad` stays that of the last step
                    records.append(
                        (*statistics, np.square(critic.forward(critic_x, frames) - target).mean())
                    )
                    return
                actor.backward(d)
                records.append(
                    (
                        *statistics.tolist(),
                        critic.regress(critic_x, frames, target, loss.value_weight),
                    )
                )
                norms.append(self._take_step(agent.max_grad_norm))
