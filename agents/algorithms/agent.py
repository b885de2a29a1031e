"""What all agents share. An agent learns from batches, and knows nothing of the loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from ..checks import check_number
from ..delay import DelayedOptimizer
from ..networks.blueprint import add_saved_masks
from ..networks.linearization import Linearization
from ..networks.modules import VALUE_KEY
from ..networks.normalizer import Moments, Normalizer
from ..networks.recurrent import State
from ..networks.stages import ByParameter
from ..surgery import resize_to
from .advantages import critic_values, generalized_advantages, standardised
from .rollout import (
    Steps,
    is_built_in,
    is_recurrent,
    network_inputs,
    read_steps,
    state_keys,
    values,
)

Metrics = dict[str, float | str]


class Agent(ABC):
    """An actor, a critic and the rule that improves them.

    The actor is a TorchRL probabilistic module. The critic writes `state_value`, or is a plain
    module from observations to values. It predicts returns divided by `return_scale`.
    """

    steps_per_update: int | None = None
    """Set by an agent that must update after this many env steps, whatever the batch size."""

    def __init__(
        self, actor: nn.Module, critic: nn.Module, gamma: float, normalize_returns: bool
    ) -> None:
        if not (isinstance(actor, TensorDictModuleBase) and hasattr(actor, "get_dist")):
            raise TypeError(
                f"the actor must come from make_actor or be a TorchRL ProbabilisticActor, and a "
                f"{type(actor).__name__} gives no distribution"
            )
        if not isinstance(critic, TensorDictModuleBase):
            critic = TensorDictModule(critic, ["observation"], [VALUE_KEY])
        if VALUE_KEY not in critic.out_keys:
            raise ValueError(f"the critic must write {VALUE_KEY!r}, not {critic.out_keys}")
        both = set(state_keys(actor)) & set(state_keys(critic))
        if both and not set(actor.parameters()) & set(critic.parameters()):
            raise ValueError(
                f"the actor and the critic both keep a memory under {sorted(map(str, both))}: "
                "give the critic's recurrent module keys of its own"
            )
        check_number("gamma", gamma, 0, 1)
        self.actor: Any = actor
        self.critic: Any = critic
        self.optimizers: list[Optimizer] = []
        self.latest: Steps | None = None
        """The steps of the last update, on which schedules measure gradients and changes."""
        self._gamma, self._normalize_returns = gamma, normalize_returns
        self._returns = Moments().to(self.device)
        self._critic_state: State = {}
        self._waiting: list[Steps] = []

    @abstractmethod
    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Metrics:
        """Learn from a collector's batch. `progress` runs from 0 to 1 over training."""

    @property
    def device(self) -> torch.device:
        return next(self.actor.parameters()).device

    @property
    def return_scale(self) -> Tensor:
        """The root mean square of the returns so far, or 1 if they are not normalised."""
        return (self._returns.variance + self._returns.mean.square()).sqrt().clamp(min=1e-6)

    def state_dict(self) -> dict[str, Any]:
        return {
            "actor": self.actor.state_dict(),
            "critic": self.critic.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "returns": self._returns.state_dict(),
            "critic_state": dict(self._critic_state),
            "waiting": [dict(steps) for steps in self._waiting],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Layers shrink and gain masks as needed to take the saved weights."""
        for module, weights in ((self.actor, state["actor"]), (self.critic, state["critic"])):
            resize_to(module, weights, optimizers=self.optimizers)
            add_saved_masks(module, weights)
            module.load_state_dict(weights)
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self._returns.load_state_dict(state["returns"])
        self._critic_state = {k: v.to(self.device) for k, v in state["critic_state"].items()}
        self._waiting = [{k: v.to(self.device) for k, v in s.items()} for s in state["waiting"]]

    def keep_units(self, kept: Mapping[str, Tensor]) -> None:
        """Cut stored recurrent states down to the units that stay, given by state key."""
        for stored in (self._critic_state, self.latest or {}, *self._waiting):
            for key in kept.keys() & stored.keys():
                stored[key] = stored[key].index_select(-1, kept[key])

    @property
    def _is_recurrent(self) -> bool:
        return is_recurrent(self.actor) or is_recurrent(self.critic)

    def _read(self, batch: TensorDictBase) -> Steps:
        return read_steps(batch.to(self.device), self.actor, self.critic)

    def _adam(
        self, parameters: Iterable[Tensor], rate: float, delay: int = 0, **options: Any
    ) -> Any:
        """Add an optimiser. Its rate falls with `_decay_rates`."""
        trainable = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        fused = self.device.type in ("cpu", "cuda")
        adam = Adam([{"params": trainable, "initial_lr": rate}], rate, fused=fused, **options)
        self.optimizers.append(DelayedOptimizer(adam, delay) if delay else adam)
        return self.optimizers[-1]

    def _decay_rates(self, progress: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * max(1.0 - progress, 0.0)

    def _estimate(
        self, steps: Steps, gae_lambda: float, ratio: Tensor | None = None, again: bool = False
    ) -> None:
        """Add `advantage` and the critic's `target` to the steps.

        `ratio` is the present policy's probability over the collecting one's. Truncated at 1, it
        cuts the traces as in V-trace (Espeholt et al. 2018). `again` is for steps seen before.
        """
        if not again:
            self._start_critic(steps)
        value, next_value, last_state = critic_values(self.critic, steps)
        scale = self.return_scale.to(value.dtype)
        value, next_value = value * scale, next_value * scale
        trust = None if ratio is None else ratio.clamp(max=1.0)
        trace = gae_lambda if trust is None else gae_lambda * trust.roll(-1, 0)
        ends = steps["terminated"], steps["done"]
        advantage = generalized_advantages(
            steps["reward"], value, next_value, *ends, self._gamma, trace
        )
        returns = value + (advantage if trust is None else trust * advantage)
        if not again:
            # Cleared here, as the next batch need not say which episodes are new.
            goes_on = ~steps["done"][-1]
            self._critic_state = {
                key: state.nan_to_num(0.0) * goes_on.view(-1, *[1] * (state.ndim - 1))
                for key, state in last_state.items()
            }
            if self._normalize_returns:
                self._returns.update(returns)
        steps["target"] = returns / self.return_scale.to(value.dtype)
        steps["advantage"] = standardised(advantage, steps["weight"])

    def _start_critic(self, steps: Steps) -> None:
        """No collector runs the critic, so its state is carried here from rollout to rollout."""
        envs = steps["done"].shape[1]
        state = {key: s for key, s in self._critic_state.items() if len(s) == envs}
        if is_built_in(self.critic):
            for key, zeros in self.critic.network.initial_state(envs).items():
                if state.setdefault(f"critic_{key}", zeros).shape != zeros.shape:
                    state[f"critic_{key}"] = zeros
        for key, first in state.items():
            steps.setdefault(key, first.unsqueeze(0))

    def _critic_gradients(self, steps: Steps, weight: float = 1.0) -> tuple[ByParameter, Tensor]:
        """The gradients of `weight` × the critic's mean squared error, and that error."""
        if is_built_in(self.critic):
            network = Linearization(self.critic.network)
            error = network(*network_inputs(self.critic, steps)) - steps["target"].unsqueeze(-1)
            return network.pull(error * (2 * weight / error.numel())), error.square().mean()
        with torch.enable_grad():
            loss = (values(self.critic, steps) - steps["target"]).square().mean()
            return gradients_of(weight * loss, self.critic), loss.detach()

    def _update_normalizers(self, steps: Steps, *modules: nn.Module) -> None:
        """Only after an update, so that a rollout and its update see the same policy."""
        found = (m for module in modules for m in module.modules() if isinstance(m, Normalizer))
        for normalizer in dict.fromkeys(found):
            normalizer.update(steps["observation"])


def gradients_of(loss: Tensor, module: nn.Module) -> ByParameter:
    """Through autograd, leaving `.grad` alone."""
    parameters = [p for p in module.parameters() if p.requires_grad]
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return dict(zip(parameters, found, strict=True))


def apply_gradients(optimizer: Optimizer, gradients: ByParameter, max_norm: float | None) -> Tensor:
    """Clip, take a step and return the norm before clipping. NaN never reaches the weights."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    try:
        # The fused step takes only gradients that are laid out like their parameters.
        found = [gradients[p].contiguous() for p in parameters]
    except KeyError:
        raise RuntimeError(
            "the optimiser holds a parameter that the networks no longer have. When you change "
            "their layers, pass optimizers=agent.optimizers, or use Trainer.remove_units"
        ) from None
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(found)))
    if max_norm is not None:
        torch._foreach_mul_(found, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    # On a GPU, asking whether the norm is finite would cost more than always cleaning.
    may_be_bad = not (norm.is_cpu and math.isfinite(norm))
    for parameter, gradient in zip(parameters, found, strict=True):
        parameter.grad = torch.where(norm.isfinite(), gradient, 0.0) if may_be_bad else gradient
    optimizer.step()
    return norm


def as_floats(metrics: Mapping[str, Tensor]) -> Metrics:
    """Read scalars from their device in one transfer."""
    numbers = torch.stack([value.float() for value in metrics.values()]).tolist()
    return dict(zip(metrics, numbers, strict=True))
