"""The one place where masks and layers change during training."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..agents.algorithms.agent import Agent
from ..agents.algorithms.rollout import policy_weight
from ..agents.masks.census import count_by_layer
from ..agents.natural.divergence import detached, mean_kl
from ..agents.schedules import Change
from ..agents.surgery.chain import network_of
from ..agents.surgery.compaction import count_disconnected
from ..collectors.base import Rollouts


def change_topology(
    agent: Agent, collector: Rollouts, change: Callable[[], Any]
) -> dict[str, float]:
    """Make a change, bring every holder of recurrent state along, and measure what it did.

    The change itself moves weights, masks, optimiser moments and queued gradients. Losses and
    collectors read the actor afresh, so they need nothing more.
    """
    before = _policy(agent)
    result = change()
    counts, kept_state = result if isinstance(result, Change) else (result or {}, {})
    agent.keep_units(kept_state)
    collector.keep_units(kept_state)
    metrics = {f"topology/{name}": float(count) for name, count in counts.items()}
    after = _policy(agent)
    if before is not None and after is not None and agent.latest is not None:
        # A change of masks falls outside any trust region, so its KL is reported apart.
        with suppress(ValueError):  # not every distribution has one in closed form
            metrics["topology/kl"] = float(mean_kl(before, after, policy_weight(agent.latest)))
    return metrics | describe_topology(agent)


def describe_topology(agent: Agent) -> dict[str, float]:
    metrics = {}
    for role, model in (("actor", agent.actor), ("critic", agent.critic)):
        network = network_of(model)
        counts = count_by_layer(network or model)
        if role == "actor" or any(count.sparsity for count in counts.values()):
            metrics |= {f"sparsity/{role}.{name}": count.sparsity for name, count in counts.items()}
            if network is not None:
                metrics[f"topology/{role}_disconnected_units"] = count_disconnected(network)
    return metrics


@torch.no_grad()
def _policy(agent: Agent) -> torch.distributions.Distribution | None:
    return None if agent.latest is None else detached(agent.distribution(agent.latest))
