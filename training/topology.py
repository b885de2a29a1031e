"""The one place where masks and layers change during training."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ..agents.algorithms.agent import Agent
from ..agents.algorithms.rollout import policy_weight
from ..agents.masks.apply import share_masks, warn_once
from ..agents.masks.census import count_by_layer, weights_that_leak
from ..agents.masks.layers import masked_weights
from ..agents.masks.paths import unreached_caution
from ..agents.natural.divergence import detached, mean_kl
from ..agents.networks import adapter
from ..agents.readout import Reading
from ..agents.schedules import Change, Masking, Schedule, Work
from ..agents.surgery.chain import network_of
from ..agents.surgery.compaction import count_disconnected
from ..collectors.base import Rollouts


class MaskWatch:
    """Sees that a run's sparsity is what it says, and tells the user what the masks get wrong."""

    def __init__(self, agent: Agent, schedules: Sequence[Schedule]) -> None:
        share_masks(nn.ModuleList([agent.actor, agent.critic]))
        self._agent, self._has_warned_of_paths = agent, False
        self._suspicion: Reading | None = None
        self._cautions = [c for s in schedules if isinstance(s, Masking) for c in s.cautions(agent)]
        for caution in self._cautions:
            warn_once(caution)
        self.check_paths()

    @property
    def warnings(self) -> list[str]:
        return [*self._cautions, *self._unreached()]

    def check_paths(self) -> None:
        for caution in () if self._has_warned_of_paths else self._unreached():
            self._has_warned_of_paths = True
            warn_once(caution)

    def _unreached(self) -> list[str]:
        actor, critic = self._agent.actor, self._agent.critic
        return [
            *filter(None, [unreached_caution(actor), unreached_caution(critic, "the critic's")])
        ]

    def caution(self, text: str | None) -> None:
        if text and text not in self._cautions:
            self._cautions.append(text)
            warn_once(text)

    def look_ahead(self) -> None:
        """Before an update, whose read of the device then tells `check_sparsity` if it need run."""
        targets = [t for m in (self._agent.actor, self._agent.critic) for t in masked_weights(m)]
        flags = [(target.weight.bool() > target.mask).any() for target in targets]
        self._suspicion = Reading(torch.stack(flags)) if flags else None

    def check_sparsity(self) -> None:
        agent, suspicion, self._suspicion = self._agent, self._suspicion, None
        if (steps := agent.latest) is None or (suspicion and not any(suspicion.get())):
            return
        for model, run in ((agent.actor, adapter.log_prob), (agent.critic, adapter.value)):
            if leaking := weights_that_leak(model, partial(_on_first_env, run, model, steps)):
                raise RuntimeError(
                    f"masked weights of {', '.join(leaking)} act on the outputs, so the sparsity "
                    "would be misreported. Read each as an attribute of its layer, as in "
                    "layer.weight, and not from parameters() or a reference kept elsewhere"
                )


def _on_first_env(run: Any, model: nn.Module, steps: Any) -> torch.Tensor:
    return run(model, steps[:1])


def change_topology(
    agent: Agent, collector: Rollouts, change: Callable[[], Any]
) -> tuple[dict[str, float], Sequence[Work]]:
    """Make a change, bring every holder of recurrent state along, and measure what it did.

    The change itself moves weights, masks, optimiser moments and queued gradients. Losses and
    collectors read the actor afresh, so they need nothing more.
    """
    before, masks = _policy(agent), {name: mask.clone() for name, mask in _masks(agent).items()}
    result = change()
    counts, kept_state, work = result if isinstance(result, Change) else (result or {}, {}, ())
    agent.keep_units(kept_state)
    collector.keep_units(kept_state)
    metrics = {f"topology/{name}": float(count) for name, count in counts.items()}
    after = _policy(agent)
    if before is not None and after is not None and agent.latest is not None:
        # A change of masks falls outside any trust region, so its KL is reported apart.
        with suppress(ValueError):  # not every distribution has one in closed form
            metrics["topology/kl"] = float(mean_kl(before, after, policy_weight(agent.latest)))
    return metrics | _turnover(masks, _masks(agent)) | describe_topology(agent), work


def _masks(agent: Agent) -> dict[str, torch.Tensor]:
    models = {"actor": agent.actor, "critic": agent.critic}
    return {
        f"{role}.{target.path}": target.mask
        for role, model in models.items()
        for target in masked_weights(network_of(model) or model)
    }


def _turnover(old: dict[str, torch.Tensor], new: dict[str, torch.Tensor]) -> dict[str, float]:
    """The share of each layer's active weights that were dropped. Empty if none was."""
    shares = {
        f"turnover/{name}": int((was > mask).count_nonzero()) / max(int(was.count_nonzero()), 1)
        for name, mask in new.items()
        if (was := old.get(name)) is not None and was.shape == mask.shape
    }
    return shares if any(shares.values()) else {}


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
