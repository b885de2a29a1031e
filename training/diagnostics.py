"""What a run reports of its networks: their weights, their arithmetic and their units' health."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from ..agents.activity import activity_of, dormant_units, effective_rank, sample_of
from ..agents.algorithms.agent import Agent, Metrics
from ..agents.algorithms.rollout import read_rollout
from ..agents.masks.census import Census, count_by_layer
from ..agents.schedules import Work, crosses
from ..agents.surgery.chain import network_of
from .flops import KNOWN_AGENTS, passes_of, uses_by_layer

_DORMANT = 0.025  # the threshold at which Sokar et al. report them
_MOST_OFTEN, _MOST_TIMES = 100_000, 20  # by default, which keeps the cost under 1% of a run


def is_due(every: float | None, before: int, now: int, total: float) -> bool:
    """Whether to measure after the iteration that took the frames from `before` to `now`."""
    every = max(_MOST_OFTEN, total / _MOST_TIMES) if every is None else every
    return every > 0 and (before == 0 or now >= total or crosses(every, before, now))


class Weights(Census):
    """A network's weights, and the FLOPs of its pass over one frame, as it is and if dense."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.dense_flops = 0.0
        self._uses: dict[str, float] = {}
        self._watched: dict[str, int] | None = None  # the layers' sizes when `_uses` was found

    def follow(self, model: nn.Module, rollout: TensorDictBase | None) -> None:
        if not self.update(model) and self._watched is not None:
            return
        if self._watched != (sizes := {name: count.total for name, count in self.layers.items()}):
            self._watched = None if rollout is None else sizes
            if rollout is not None:
                with _if_possible():
                    self._uses = uses_by_layer(model, rollout)
        self.flops = self.dense_flops = 0.0
        for name, count in self.layers.items():
            uses = self._uses.get(name, self._uses.get(name.rpartition(".")[0], 1))
            self.flops += 2 * uses * count.active
            self.dense_flops += 2 * uses * count.total


class Diagnostics:
    def __init__(self, agent: Agent) -> None:
        self.actor, self.critic = Weights(), Weights()
        self.training_flops: float | None = 0.0 if isinstance(agent, KNOWN_AGENTS) else None
        """None where it is not known: for a user's own algorithm, or after an older checkpoint."""

    def recount(self, agent: Agent) -> None:
        self.actor.follow(agent.actor, agent.latest)
        self.critic.follow(agent.critic, agent.latest)

    def add_updates(
        self, agent: Agent, batch: TensorDictBase, reports: Iterable[Metrics | None]
    ) -> None:
        """One for each report, on batches shaped like this one."""
        if agent.latest is None:  # the actor has run all the same
            with _if_possible():
                self.actor.follow(agent.actor, read_rollout(batch.to(agent.device), agent.actor))
        self.recount(agent)
        if self.training_flops is not None:
            shape = batch.numel() // batch.shape[-1], batch.shape[-1]
            for report in reports:
                actor, critic = passes_of(agent, shape, report or {})
                self.training_flops += actor * self.actor.flops + critic * self.critic.flops

    def add_change(self, agent: Agent, work: Iterable[Work]) -> None:
        """A schedule's passes are priced at the weights from before its change."""
        for model, passes, dense_passes in work:
            own = self.actor if model is agent.actor else self.critic
            if self.training_flops is not None:
                self.training_flops += passes * own.flops + dense_passes * own.dense_flops
        self.recount(agent)

    def measure(self, agent: Agent) -> dict[str, float]:
        """The figures that are too costly, or change too slowly, for every iteration."""
        metrics = {}
        for role, weights in (("actor", self.actor), ("critic", self.critic)):
            model: Any = getattr(agent, role)
            for name, count in count_by_layer(network_of(model) or model).items():
                metrics[f"density/{role}.{name}"] = 1 - count.sparsity
            metrics[f"flops/{role}_inference"] = weights.flops
            if agent.latest is not None:
                with _if_possible():
                    metrics |= _of_units(model, role, agent.latest)
        return metrics


def _of_units(model: nn.Module, role: str, rollout: TensorDictBase) -> dict[str, float]:
    means, features = activity_of(model, sample_of(model, rollout))
    counts = {name: int(dormant_units(each, _DORMANT).sum()) for name, each in means.items()}
    metrics = {f"dormant/{role}.{name}": n / len(means[name]) for name, n in counts.items()}
    if means:
        metrics[f"dormant/{role}"] = sum(counts.values()) / sum(map(len, means.values()))
    if features is not None:
        metrics[f"effective_rank/{role}"] = float(effective_rank(features))
    return metrics


@contextmanager
def _if_possible() -> Iterator[None]:
    """A user's module may refuse a hook or a smaller batch, which must not end the run."""
    try:
        yield
    except Exception:
        logging.getLogger("sparsefly").debug("A diagnostic is left out", exc_info=True)
