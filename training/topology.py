"""The one place where masks and layers change during training."""

from collections.abc import Callable

import torch

from ..agents.algorithms.agent import Agent
from ..agents.algorithms.rollout import choices, distribution, is_built_in, network_inputs
from ..agents.masks.census import count_by_layer
from ..agents.natural.divergence import detached, mean_kl
from ..agents.networks.linearization import Linearization
from ..agents.schedules import Change
from ..agents.surgery.chain import network_of
from ..agents.surgery.compaction import count_disconnected
from ..collectors.base import Rollouts


def change_topology(
    agent: Agent, collector: Rollouts, change: Callable[[], Change]
) -> dict[str, float]:
    """Make a change, bring every holder of recurrent state along, and measure what it did.

    The change itself moves weights, masks, optimiser moments and queued gradients. Losses and
    collectors read the actor afresh, so they need nothing more.
    """
    before = _policy(agent)
    counts, kept_state = change()
    agent.keep_units(kept_state)
    collector.keep_units(kept_state)
    metrics = {f"topology/{name}": float(count) for name, count in counts.items()}
    after = _policy(agent)
    if before is not None and after is not None and agent.latest is not None:
        # A change of masks falls outside any trust region, so its KL is reported apart.
        weight = choices(agent.actor, agent.latest).weight
        metrics["topology/kl"] = float(mean_kl(before, after, weight))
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
    actor, steps = agent.actor, agent.latest
    if steps is None:
        return None
    if is_built_in(actor):
        outputs = Linearization(actor.network, differentiable=False)(*network_inputs(actor, steps))
        return actor.family.distribution(outputs)
    return detached(distribution(actor, steps))
