"""Trust-region policy optimisation (Schulman et al. 2015)."""

from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from ..checks import Count, Natural, NonNegative, Positive, Share, checked
from ..natural.fisher import policy_fisher
from ..natural.trust_region import (
    Fraction,
    Measure,
    Proposal,
    TrustRegion,
    attempt,
    measuring,
    propose,
    search,
)
from ..networks import adapter
from ..readout import Reading
from ..seam import Number, stage
from .agent import Agent, Metrics
from .descent import gradient_step
from .losses import Penalties, Terms, TRPOLoss, named_functions, total_loss, value_error
from .rollout import minibatches, policy_weight, shuffled, take


class TRPO(Agent):
    """TRPO for any actor and critic: dense or masked, feed-forward or recurrent.

    Args:
        max_kl, damping, cg_steps, line_search, backtracks, backtrack_ratio: As in `TrustRegion`.
        fisher_fraction: The share of the batch on which Fisher products are taken. A recurrent
            actor gets that share of the sequences.
        critic_epochs, minibatch_size, learning_rate: How Adam fits the critic. A minibatch is by
            default a quarter of the batch.
        decay: Whether `max_kl` and the critic's learning rate fall linearly over training.
        delay: Refused unless 0, as a step that was searched for under other weights has no meaning.
        penalties: Functions `(agent, batch)` by name. Each gives a scalar that joins `loss`.
    """

    @checked
    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        max_kl: Positive = TrustRegion.max_kl,
        damping: NonNegative = TrustRegion.damping,
        cg_steps: Count = TrustRegion.cg_steps,
        line_search: bool = TrustRegion.line_search,
        backtracks: Natural = TrustRegion.backtracks,
        backtrack_ratio: Fraction = TrustRegion.backtrack_ratio,
        fisher_fraction: Fraction = 1.0,
        entropy_weight: NonNegative = 0.0,
        critic_epochs: Count = 4,
        minibatch_size: Count | None = None,
        learning_rate: NonNegative = 2e-3,
        decay: bool = True,
        gamma: Share = 0.99,
        gae_lambda: Share = 0.95,
        normalize_returns: bool = True,
        delay: int = 0,
        penalties: Penalties | None = None,
    ) -> None:
        super().__init__(actor, critic, gamma, normalize_returns)
        if delay != 0:
            raise ValueError(
                "TRPO's step can't be delayed: its size is checked against the KL under these "
                "weights, so applied to later ones it has no trust region. Use PPO with a delay"
            )
        if set(self.actor.parameters()) & set(self.critic.parameters()):
            raise ValueError(
                "TRPO needs an actor and a critic that share no parameters, or fitting the critic "
                "would move the policy out of its trust region"
            )
        self.loss: nn.Module = TRPOLoss(self.actor, entropy_weight=entropy_weight)
        self.penalties = named_functions(penalties)
        self.max_kl, self.damping, self.cg_steps = max_kl, damping, cg_steps
        self.line_search, self.backtracks = line_search, backtracks
        self.backtrack_ratio = backtrack_ratio
        self.fisher_fraction, self.gae_lambda, self.decay = fisher_fraction, gae_lambda, decay
        self.critic_epochs, self.minibatch_size = critic_epochs, minibatch_size
        self.optimizer = self._adam(self.critic.parameters(), learning_rate, eps=1e-5)

    @torch.inference_mode(False)
    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Metrics:
        rollout = self.read(batch)
        region = TrustRegion(
            **{each.name: getattr(self, each.name) for each in fields(TrustRegion)}
        )
        if self.decay:
            self.decay_rates(progress)
            region = replace(region, max_kl=region.max_kl * max(1 - progress, 1e-3))
        proposal, terms = self._propose(rollout, float(region.max_kl))
        logged = Reading(torch.stack([term.float() for term in terms.values()]))
        step = search(region, self.actor, proposal, partial(self._try, rollout, proposal))
        # A step that failed leaves the actor as it was, down to its normaliser.
        self.update_normalizers(rollout, self.critic, *([self.actor] if step.accepted else []))
        figures = {name: value for name, value in asdict(step).items() if value is not None}
        figures["accepted"] = float(step.accepted)
        return figures | dict(zip(terms, logged.get(), strict=True))

    @stage("proposal", always=False)
    def _propose(self, rollout: TensorDictBase, max_kl: Number) -> tuple[Proposal, Terms]:
        """Fit the critic, and find the actor's step. The terms are those from before it."""
        self.estimate_advantages(rollout, self.gae_lambda)
        value_loss, steps = self._fit_critic(rollout), self._steps(rollout)
        sample, terms = self._fisher_sample(rollout, steps), {}
        fisher = policy_fisher(self.actor, sample, policy_weight(sample), self.damping)
        proposal = propose(self.actor, self._measure(steps, terms), fisher, max_kl, self.cg_steps)
        return proposal, terms | {"value_loss": value_loss}

    @stage("trial", always=False)
    def _try(self, rollout: TensorDictBase, proposal: Proposal, share: Number) -> torch.Tensor:
        steps = self._steps(rollout)
        return attempt(self.actor, self._measure(steps, {}), policy_weight(steps), proposal, share)

    def _steps(self, rollout: TensorDictBase) -> TensorDictBase:
        return rollout if adapter.is_recurrent(self.actor) else rollout.reshape(-1)

    def _measure(self, steps: TensorDictBase, terms: Terms) -> Measure:
        """Each measurement leaves the loss's figures in `terms`."""

        def objective(_: Any) -> torch.Tensor:
            loss, found = total_loss(self, steps)
            terms.update(found)
            return -loss

        policy = torch.no_grad()(lambda: self.distribution(steps))  # only the KL reads it
        return measuring(self.actor, policy, objective)

    @stage("critic")
    @torch.enable_grad()
    def _fit_critic(self, rollout: TensorDictBase) -> torch.Tensor:
        """Take Adam's steps, and return the mean of their squared errors."""
        needed, losses = rollout.select(*self.critic.in_keys, "is_init", "value_target"), []
        for _ in range(self.critic_epochs):
            for steps in minibatches(
                needed, self.minibatch_size, adapter.is_recurrent(self.critic)
            ):
                loss = value_error(self.critic, steps)
                gradient_step(self.optimizers, loss)
                losses.append(loss.detach())
        return torch.stack(losses).mean()

    def _fisher_sample(self, rollout: TensorDictBase, steps: TensorDictBase) -> TensorDictBase:
        if self.fisher_fraction == 1:
            return steps
        order, _ = shuffled(rollout, None, whole_sequences=steps is rollout)
        return take(steps, order[: max(round(self.fisher_fraction * len(order)), 1)])

    def _trained(self) -> Any:
        return self.critic.parameters()
