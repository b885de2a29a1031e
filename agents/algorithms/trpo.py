"""Trust-region policy optimisation (Schulman et al. 2015)."""

from dataclasses import asdict, fields, replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from ..checks import Count, Natural, NonNegative, Positive, Share, checked
from ..natural.fisher import policy_fisher
from ..natural.trust_region import Fraction, TrustRegion
from ..networks import adapter
from ..seam import stage
from .agent import Agent, Metrics
from .descent import gradient_step, means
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
        self.estimate_advantages(rollout, self.gae_lambda)
        value_loss = self._fit_critic(rollout)

        steps = rollout if adapter.is_recurrent(self.actor) else rollout.reshape(-1)
        sample = self._fisher_sample(rollout, steps)
        records: list[Terms] = []

        def objective(_: Any) -> torch.Tensor:
            loss, terms = total_loss(self, steps)
            records.append(terms)
            return -loss

        step = region.step(
            self.actor,
            torch.no_grad()(lambda: self.distribution(steps)),  # only the KL reads it
            objective,
            weight=policy_weight(steps),
            fisher=policy_fisher(self.actor, sample, policy_weight(sample), region.damping),
        )
        # A step that failed leaves the actor as it was, down to its normaliser.
        self.update_normalizers(rollout, self.critic, *([self.actor] if step.accepted else []))
        figures = {name: value for name, value in asdict(step).items() if value is not None}
        logged = means([records[0] | {"value_loss": value_loss}])  # the loss before the step
        return figures | {"accepted": float(step.accepted)} | logged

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
