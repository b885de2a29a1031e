"""Schedules that change an agent's masks or layers between an update and the next rollout.

A schedule keeps no state. What it does follows from the networks and from how far training has
come, so a resumed run needs nothing from it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Normal

from .algorithms.agent import Agent
from .algorithms.losses import value_error
from .algorithms.rollout import policy_weight, weighted_mean
from .checks import Count, Share, checked
from .masks import pruning
from .masks.allocation import Sparsity
from .masks.apply import require_maskable, unmaskable_caution
from .masks.census import count_weights
from .masks.layers import masked_weights
from .natural.fisher import policy_fisher
from .natural.refit import Passes, refitted
from .networks import adapter
from .surgery.chain import hidden_sizes, network_of, shrink_network
from .surgery.cuts import commit_cuts
from .surgery.importance import importance_by_activation, importance_by_magnitude
from .surgery.narrowing import Importance, layer_widths, weakest_units

_FRAMES_TO_PRUNE_BY = 4096


class Work(NamedTuple):
    """A network's arithmetic, in forward passes over one frame. A backward pass counts as two."""

    model: nn.Module
    passes: float
    dense_passes: float = 0.0  # over masked weights too


class Change(NamedTuple):
    """What a schedule did: counts to log, which recurrent units stay by state key, and its cost."""

    counts: dict[str, int]
    kept_state: dict[str, Tensor]
    work: Sequence[Work] = ()


class Schedule(ABC):
    """Changes an agent between an update and the next rollout. Times are shares of training."""

    def prepare(self, agent: Agent) -> None:  # noqa: B027
        """Called once before training. It may refuse an agent that doesn't suit."""

    def is_due(self, before: float, now: float) -> bool:
        """Whether to act after the update that took training from `before` to `now`."""
        return True

    @abstractmethod
    def apply(self, agent: Agent, before: float, now: float) -> Change | Mapping[str, float] | None:
        """Make the change. Any figures that it returns are logged under `topology/`."""


@dataclass(frozen=True, kw_only=True)
class Sparsifying(Schedule):
    """Acts on the actor, and with `critic` on the critic too."""

    critic: bool = False

    def _models(self, agent: Agent) -> list[nn.Module]:
        return [agent.actor, agent.critic] if self.critic else [agent.actor]


class Masking(Sparsifying):
    """Changes masks."""

    def prepare(self, agent: Agent) -> None:
        for model in self._models(agent):
            require_maskable(model, type(self).__name__)
            pruning.prunable(model)

    def cautions(self, agent: Agent) -> list[str]:
        """What a user should know before training."""
        models = (network_of(model) or model for model in self._models(agent))
        return [text for m in models if (text := unmaskable_caution(m, type(self).__name__))]


def _check_window(start: float, end: float) -> None:
    if end < start:
        raise ValueError(f"end must be a number of at least {start:g} and at most 1, not {end!r}")


def crosses(interval: float, before: float, now: float) -> bool:
    return interval == 0 or math.floor(now / interval) > math.floor(before / interval)


def _has_reached(model: nn.Module, sparsity: float) -> bool:
    count = count_weights(model)
    return count.active <= round((1 - sparsity) * count.total)


def latest_rollout(agent: Agent) -> TensorDictBase | None:
    """None only while a lag holds back the first update."""
    if agent.latest is None and not agent.lagging:
        raise ValueError(
            "this schedule needs a rollout: train first, with an agent that calls read"
        )
    return agent.latest


def _refitted(agent: Agent, model: Any, steps: TensorDictBase) -> AbstractContextManager[Passes]:
    if model is agent.critic:  # for which the KL is half the squared error
        return refitted(model, lambda: Normal(agent.value(steps), 1.0))
    fisher = partial(policy_fisher, model, steps, torch.ones_like(policy_weight(steps)))
    return refitted(model, partial(agent.distribution, steps), fisher)


@checked
@dataclass(frozen=True)
class GradualPruning(Masking):
    """Prunes the smallest weights along a cubic curve, from `start` to `sparsity` at `end`.

    `scope` spreads the sparsity over the layers by "erk" or "uniform", or with "global" ranks all
    weights together. It acts every `interval`, and always at the end. `critic_sparsity` gives the
    critic a target of its own, whatever `critic` is.

    Two options use the latest rollout. `by="fisher"` ranks a weight by the KL that its loss would
    cause. With `refit`, the remaining weights make up for the lost ones.

    Adam moves each weight about as far however few are left, so a sparse network learns slowly.
    With `rate_exponent` p, each cut multiplies a learning rate by (weights before / after)ᵖ.
    """

    sparsity: Sparsity = 0.9
    critic_sparsity: Sparsity | None = field(default=None, kw_only=True)
    start: Share = field(default=0.2, kw_only=True)
    end: Share = field(default=0.8, kw_only=True)
    interval: Share = field(default=0.005, kw_only=True)
    scope: pruning.Scope = field(default="erk", kw_only=True)
    by: Literal["magnitude", "fisher"] = field(default="magnitude", kw_only=True)
    refit: bool = field(default=False, kw_only=True)
    rate_exponent: Share = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        _check_window(self.start, self.end)

    def _models(self, agent: Agent) -> list[nn.Module]:
        if self.critic_sparsity is None:
            return super()._models(agent)
        return [model for model in (agent.actor, agent.critic) if self._target(agent, model)]

    def _target(self, agent: Agent, model: nn.Module) -> float:
        own = self.critic_sparsity if model is agent.critic else None
        return self.sparsity if own is None else own

    def cautions(self, agent: Agent) -> list[str]:
        found = super().cautions(agent)
        for model in self._models(agent):
            start, end = count_weights(model).sparsity, self._target(agent, model)
            if start and not _has_reached(model, end):
                role = "actor" if model is agent.actor else "critic"
                found.append(
                    f"the {role} starts with {start:.1%} of its weights masked, and GradualPruning "
                    f"will prune those masks further, to {end:.1%}. To keep them as they are, "
                    "train without it (agent=ppo, or pruning.method=none sparsity=0)"
                )
        return found

    def is_due(self, before: float, now: float) -> bool:
        ends = before <= self.end <= now
        return ends or (self.start < now < self.end and crosses(self.interval, before, now))

    def apply(self, agent: Agent, before: float, now: float) -> Change:
        progress = 1.0 if now >= self.end else (now - self.start) / (self.end - self.start)
        removed, steps = 0, latest_rollout(agent) if self.by == "fisher" or self.refit else None
        work: list[Work] = []
        counts = _active_by_group(agent) if self.rate_exponent else []
        if steps is not None:  # whole sequences, of about as many frames as it takes
            steps = steps[: math.ceil(_FRAMES_TO_PRUNE_BY / steps.shape[1])]
        for model in self._models(agent):
            run, scales = adapter.value if model is agent.critic else adapter.log_prob, None
            if _has_reached(model, final := self._target(agent, model)):
                continue
            sparsity = pruning.cubic_sparsity(final, progress)
            if self.by == "fisher" and steps is not None:
                scales = pruning.sensitivities(model, partial(run, model, steps))
                work.append(Work(model, (1 + 2 * pruning.PROBES) * steps.numel()))
            with (
                _refitted(agent, model, steps)
                if self.refit and steps is not None
                else nullcontext()
            ) as refit:
                removed += pruning.prune_by_magnitude(
                    model, sparsity, self.scope, agent.optimizers, final, scales, keep_paths=True
                )
            if refit is not None and steps is not None:
                work.append(Work(model, refit.count * steps.numel()))
        for (group, was), (_, left) in zip(counts, counts and _active_by_group(agent), strict=True):
            if left < was:
                group["lr"] *= (was / max(left, 1)) ** self.rate_exponent
        return Change({"pruned_weights": removed}, {}, work)


def _active_by_group(agent: Agent) -> list[tuple[dict[str, Any], int]]:
    """Each group of the optimisers' parameters, and the active weights in its matrices."""
    masks = {t.weight: t.mask for m in (agent.actor, agent.critic) for t in masked_weights(m)}
    return [
        (group, sum(int(masks[p].sum()) if p in masks else p.numel() for p in matrices))
        for optimizer in agent.optimizers
        for group in optimizer.param_groups
        if (matrices := [p for p in group["params"] if p.ndim > 1])
    ]


@checked
@dataclass(frozen=True, kw_only=True)
class SET(Masking):
    """Every `interval`, moves the smallest active weights to random places (Mocanu et al. 2018).

    The share that moves falls from `fraction` to zero at `end`. Each layer keeps its number of
    active weights, so the actor must start sparse, or with `critic` the critic.
    """

    fraction: Share = 0.3
    end: Share = 0.77
    interval: Share = 0.01

    def prepare(self, agent: Agent) -> None:
        super().prepare(agent)
        role = "critic" if self.critic else "actor"
        if count_weights(getattr(agent, role)).sparsity == 0:
            raise ValueError(
                f"{type(self).__name__} moves weights within a sparse network, but the {role} "
                f"is dense. Give the {role} a sparsity"
            )

    def is_due(self, before: float, now: float) -> bool:
        return now < self.end and crosses(self.interval, before, now)

    def apply(self, agent: Agent, before: float, now: float) -> Change:
        fraction, moved = pruning.cosine_fraction(self.fraction, now / self.end), 0
        models = [model for model in self._models(agent) if count_weights(model).sparsity]
        for model in models:
            score = self._growth_score(agent, model)
            moved += pruning.rewire(model, fraction, score, agent.optimizers)
        return Change({"rewired_weights": moved}, {}, [self._work(agent, m) for m in models])

    def _work(self, agent: Agent, model: nn.Module) -> Work:
        return Work(model, 0)

    def _growth_score(self, agent: Agent, model: nn.Module) -> Any:
        return torch.rand_like


@checked
@dataclass(frozen=True, kw_only=True)
class RigL(SET):
    """Like `SET`, but grows where the latest rollout's gradient is largest (Evci et al. 2020)."""

    def _work(self, agent: Agent, model: nn.Module) -> Work:
        frames = 0 if agent.latest is None else agent.latest.numel()
        return Work(model, 2 * frames, frames)  # only the weights' gradient has to be dense

    def _growth_score(self, agent: Agent, model: nn.Module) -> Any:
        if (steps := latest_rollout(agent)) is None:
            return torch.rand_like

        def loss() -> Tensor:
            if model is agent.critic:
                return value_error(model, steps)
            gain = adapter.log_prob(model, steps) * steps["advantage"].squeeze(-1)
            return weighted_mean(gain, policy_weight(steps))

        gradients = pruning.dense_gradients(model, loss)
        return lambda weight: gradients[weight].abs()


@checked
@dataclass(frozen=True)
class UnitPruning(Sparsifying):
    """Removes the least important hidden units, until the layers have the widths in `hidden`.

    They go at an even pace from `start` to `end`, or all at once if the two are equal. `layers`
    names the layer of each width, where those are not just the network's hidden layers in order.
    """

    hidden: Sequence[Count] = (32, 32)
    start: Share = field(default=0.5, kw_only=True)
    end: Share = field(default=0.5, kw_only=True)
    by: Importance = field(default="activation", kw_only=True)
    layers: Sequence[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_window(self.start, self.end)

    def prepare(self, agent: Agent) -> None:
        for model in self._models(agent):
            sizes = layer_widths(model, self.layers, len(self.hidden))
            if len(sizes) != len(self.hidden) or any(map(int.__gt__, self.hidden, sizes.values())):
                raise ValueError(
                    f"hidden layers of {list(sizes.values())} can't shrink to {list(self.hidden)}. "
                    f"They are {', '.join(sizes) or 'none'}; `layers` chooses others"
                )

    def is_due(self, before: float, now: float) -> bool:
        return before == 0 or (before <= self.end and now >= self.start)

    def apply(self, agent: Agent, before: float, now: float) -> Change | None:
        if now < self.start:  # what can't be done is refused now, and not in mid-run
            for model in self._models(agent):
                self._narrow_traced(agent, model, 1.0, trial=True)
            return None
        first = max(before, self.start)
        share = 1.0 if now >= self.end else (now - first) / (self.end - first)
        removed, kept_state = 0, {}
        for model, prefix in zip(self._models(agent), ("", "critic_"), strict=False):
            removed += self._narrow_traced(agent, model, share)
            if counts := self._surplus(model, share, chained=True):
                network: Any = network_of(model)
                scores = self._importance(agent, model)
                gone = {name: scores[name].topk(n, largest=False)[1] for name, n in counts.items()}
                kept = shrink_network(network, gone, optimizers=agent.optimizers)
                kept_state.update({prefix + key: units for key, units in kept.items()})
                removed += sum(counts.values())
        return Change({"removed_units": removed}, kept_state)

    def _surplus(self, model: nn.Module, share: float, *, chained: bool) -> dict[str, int]:
        """How many units go now, from the layers of a built-in chain or from the others."""
        chain = hidden_sizes(network) if (network := network_of(model)) else {}
        sizes = layer_widths(model, self.layers, len(self.hidden))
        return {
            name: count
            for (name, size), width in zip(sizes.items(), self.hidden, strict=True)
            if (name in chain) == chained and (count := round(share * (size - width))) > 0
        }

    def _narrow_traced(self, agent: Agent, model: Any, share: float, trial: bool = False) -> int:
        removed, run = 0, adapter.value if model is agent.critic else adapter.log_prob
        others = [agent.actor if model is agent.critic else agent.critic]
        for name in self._surplus(model, share, chained=False):
            # Asked again, since layers that feed one sum lose their units together.
            if count := self._surplus(model, share, chained=False).get(name):
                if (steps := agent.latest) is None and trial:
                    continue
                if steps is None:
                    raise ValueError(f"tracing {name!r} needs a rollout: train first")
                steps = steps[: math.ceil(_FRAMES_TO_PRUNE_BY / steps.shape[1])]
                outputs = partial(run, model, steps)
                cuts = weakest_units(model, name, count, outputs, self.by, others)
                if not trial:
                    commit_cuts(model, cuts, agent.optimizers)
                    removed += count
        return removed

    def _importance(self, agent: Agent, model: Any) -> dict[str, Tensor]:
        if self.by == "magnitude":
            return importance_by_magnitude(model.network)
        if (steps := agent.latest) is None:
            raise ValueError("ranking units by activation needs a rollout: train first")
        prefix = "critic_" if model is agent.critic else ""
        state = {key: steps[prefix + key][:, 0] for key in model.network.state_shapes}
        observation, keep = model.network.read(steps).transpose(0, 1), ~steps["is_init"][..., 0].T
        return importance_by_activation(model.network, observation, state, keep)
