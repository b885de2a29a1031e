"""Schedules that change an agent's masks or layers between an update and the next rollout.

A schedule keeps no state. What it does follows from the networks and from how far training has
come, so a resumed run needs nothing from it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from .algorithms.agent import Agent
from .algorithms.rollout import (
    Steps,
    distribution,
    is_built_in,
    log_probabilities,
    network_inputs,
    values,
    weighted_mean,
)
from .checks import check_number
from .masks.allocation import check_sparsity
from .masks.census import count_weights
from .masks.pruning import (
    Scope,
    cosine_fraction,
    cubic_sparsity,
    dense_gradients,
    prunable,
    prune_by_magnitude,
    rewire,
)
from .masks.sensitivity import sensitivities
from .natural.fisher import LinearizedFisher
from .natural.refit import refitted
from .surgery.chain import hidden_sizes, network_of, shrink_network
from .surgery.importance import importance_by_activation, importance_by_magnitude

Importance = Literal["magnitude", "activation"]

_FRAMES_TO_PRUNE_BY = 4096


class Change(NamedTuple):
    """What a schedule did: counts to log, and which recurrent units stay, by state key."""

    counts: dict[str, int]
    kept_state: dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """Acts on the actor, and with `critic` on the critic too. Times are shares of training."""

    critic: bool = False

    def prepare(self, agent: Agent) -> None:
        """Refuse an agent that doesn't suit, and add masks before any worker copies the actor."""
        for model in self._models(agent):
            if not prunable(model):
                raise ValueError(f"{type(self).__name__} found no layer that takes a mask")

    @abstractmethod
    def is_due(self, before: float, now: float) -> bool:
        """Whether to act after the update that took training from `before` to `now`."""

    @abstractmethod
    def apply(self, agent: Agent, before: float, now: float) -> Change: ...

    def _models(self, agent: Agent) -> list[nn.Module]:
        return [agent.actor, agent.critic] if self.critic else [agent.actor]


def _check_window(start: float, end: float) -> None:
    check_number("start", start, 0, 1)
    check_number("end", end, start, 1)


def _crosses(interval: float, before: float, now: float) -> bool:
    return interval == 0 or math.floor(now / interval) > math.floor(before / interval)


def _first_envs(steps: Steps) -> Steps:
    """Whole sequences, of about as many frames as it takes to rank and refit weights."""
    count = math.ceil(_FRAMES_TO_PRUNE_BY / len(steps["done"]))
    return {key: value[:, :count] for key, value in steps.items()}


def _refitted(agent: Agent, model: Any, steps: Steps) -> AbstractContextManager[None]:
    if model is agent.critic:  # for which the KL is half the squared error
        return refitted(model, lambda: Normal(values(model, steps), 1.0))
    fisher = partial(LinearizedFisher.of_steps, model, steps, torch.ones_like(steps["weight"]))
    policy = partial(distribution, model, steps)
    return refitted(model, policy, fisher if is_built_in(model) else None)


@dataclass(frozen=True)
class GradualPruning(Schedule):
    """Prunes the smallest weights along a cubic curve, from `start` to `sparsity` at `end`.

    `scope` spreads the sparsity over the layers by "erk" or "uniform", or with "global" ranks all
    weights together. It acts every `interval`, and always at the end.

    Two options use the latest rollout. `by="fisher"` ranks a weight by the KL that its loss would
    cause. With `refit`, the remaining weights make up for the lost ones.
    """

    sparsity: float = 0.9
    start: float = field(default=0.2, kw_only=True)
    end: float = field(default=0.8, kw_only=True)
    interval: float = field(default=0.005, kw_only=True)
    scope: Scope = field(default="erk", kw_only=True)
    by: Literal["magnitude", "fisher"] = field(default="magnitude", kw_only=True)
    refit: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_sparsity(self.sparsity)
        _check_window(self.start, self.end)
        check_number("interval", self.interval, 0, 1)
        if self.scope not in ("erk", "uniform", "global"):
            raise ValueError(f"scope must be erk, uniform or global, not {self.scope!r}")
        if self.by not in ("magnitude", "fisher"):
            raise ValueError(f"by must be magnitude or fisher, not {self.by!r}")

    def is_due(self, before: float, now: float) -> bool:
        ends = before <= self.end <= now
        return ends or (self.start < now < self.end and _crosses(self.interval, before, now))

    def apply(self, agent: Agent, before: float, now: float) -> Change:
        progress = 1.0 if now >= self.end else (now - self.start) / (self.end - self.start)
        sparsity = cubic_sparsity(self.sparsity, progress)
        # With a lag, the first batches bring no update.
        removed, steps = 0, _first_envs(agent.latest) if agent.latest else {}
        for model in self._models(agent):
            results = partial(values if model is agent.critic else log_probabilities, model, steps)
            scales = sensitivities(model, results) if self.by == "fisher" and steps else None
            with _refitted(agent, model, steps) if self.refit and steps else nullcontext():
                removed += prune_by_magnitude(
                    model, sparsity, self.scope, agent.optimizers, self.sparsity, scales
                )
        return Change({"pruned_weights": removed}, {})


@dataclass(frozen=True, kw_only=True)
class SET(Schedule):
    """Every `interval`, moves the smallest active weights to random places (Mocanu et al. 2018).

    The share that moves falls from `fraction` to zero at `end`. The networks must start sparse,
    and each layer keeps its number of active weights.
    """

    fraction: float = 0.3
    end: float = 0.77
    interval: float = 0.01

    def __post_init__(self) -> None:
        check_number("fraction", self.fraction, 0, 1)
        check_number("end", self.end, 0, 1)
        check_number("interval", self.interval, 0, 1)

    def prepare(self, agent: Agent) -> None:
        super().prepare(agent)
        for name, model in zip(("actor", "critic"), self._models(agent), strict=False):
            if count_weights(model).sparsity == 0:
                raise ValueError(
                    f"{type(self).__name__} moves weights within a sparse network, but the {name} "
                    f"is dense. Give the {name} a sparsity"
                )

    def is_due(self, before: float, now: float) -> bool:
        return now < self.end and _crosses(self.interval, before, now)

    def apply(self, agent: Agent, before: float, now: float) -> Change:
        fraction, moved = cosine_fraction(self.fraction, now / self.end), 0
        for model in self._models(agent):
            moved += rewire(model, fraction, self._growth_score(agent, model), agent.optimizers)
        return Change({"rewired_weights": moved}, {})

    def _growth_score(self, agent: Agent, model: nn.Module) -> Any:
        return torch.rand_like


@dataclass(frozen=True, kw_only=True)
class RigL(SET):
    """Like `SET`, but grows where the latest rollout's gradient is largest (Evci et al. 2020)."""

    def _growth_score(self, agent: Agent, model: nn.Module) -> Any:
        steps = agent.latest
        if steps is None:  # with a lag, the first batches bring no update
            return torch.rand_like

        def loss() -> Tensor:
            if model is agent.critic:
                return (values(model, steps) - steps["target"]).square().mean()
            gain = log_probabilities(model, steps) * steps["advantage"]
            return weighted_mean(gain, steps["weight"])

        gradients = dense_gradients(model, loss)
        return lambda weight: gradients[weight].abs()


@dataclass(frozen=True)
class UnitPruning(Schedule):
    """Removes the least important hidden units, until the layers have the widths in `hidden`.

    They go at an even pace from `start` to `end`, or all at once if the two are equal.
    """

    hidden: Sequence[int] = (32, 32)
    start: float = field(default=0.5, kw_only=True)
    end: float = field(default=0.5, kw_only=True)
    by: Importance = field(default="activation", kw_only=True)

    def __post_init__(self) -> None:
        _check_window(self.start, self.end)
        if self.by not in ("magnitude", "activation"):
            raise ValueError(f"by must be magnitude or activation, not {self.by!r}")
        widths = self.hidden
        if not isinstance(widths, Sequence) or not all(type(n) is int and n > 0 for n in widths):
            raise ValueError(f"hidden must list positive widths, such as [32, 32], not {widths!r}")

    def prepare(self, agent: Agent) -> None:
        for model in self._models(agent):
            if (network := network_of(model)) is None:
                raise ValueError(
                    "units are ranked only in networks from make_actor and make_critic. For a "
                    "model of your own, choose the units and call sparsefly.agents.remove_units"
                )
            sizes = list(hidden_sizes(network).values())
            if len(sizes) != len(self.hidden) or any(map(int.__gt__, self.hidden, sizes)):
                raise ValueError(f"hidden layers of {sizes} can't shrink to {list(self.hidden)}")

    def is_due(self, before: float, now: float) -> bool:
        return before <= self.end and now >= self.start

    def apply(self, agent: Agent, before: float, now: float) -> Change:
        first = max(before, self.start)
        share = 1.0 if now >= self.end else (now - first) / (self.end - first)
        removed, kept_state = 0, {}
        for model, prefix in zip(self._models(agent), ("", "critic_"), strict=False):
            network: Any = model.network
            scores = self._importance(agent, model)
            gone = {
                name: score.topk(count, largest=False).indices
                for (name, score), width in zip(scores.items(), self.hidden, strict=True)
                if (count := round(share * (len(score) - width))) > 0
            }
            kept = shrink_network(network, gone, optimizers=agent.optimizers)
            kept_state.update({prefix + key: units for key, units in kept.items()})
            removed += sum(map(len, gone.values()))
        return Change({"removed_units": removed}, kept_state)

    def _importance(self, agent: Agent, model: Any) -> dict[str, Tensor]:
        if self.by == "magnitude":
            return importance_by_magnitude(model.network)
        if agent.latest is None:
            raise ValueError("ranking units by activation needs a rollout: train first")
        return importance_by_activation(model.network, *network_inputs(model, agent.latest))
