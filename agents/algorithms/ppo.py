"""Proximal policy optimisation (Schulman et al. 2017)."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..checks import Count, Natural, NonNegative, Positive, Share, checked
from ..networks import adapter
from ..readout import as_floats
from ..seam import stage
from .agent import Agent, Metrics
from .descent import can_skip, gradient_step, means, means_until_stopped
from .losses import Penalties, PPOLoss, Terms, named_functions, total_loss
from .rollout import policy_weight


class PPO(Agent):
    """PPO for any actor and critic: dense or masked, feed-forward or recurrent.

    Args:
        epochs: Passes over each batch.
        minibatch_size: Frames for each step, by default a quarter of the batch. Recurrent networks
            get whole sequences.
        decay: Whether the learning rate falls linearly to zero over training.
        max_grad_norm: The limit on the joint gradient of actor and critic.
        max_kl: An update stops once a minibatch's KL from the collecting policy passes this.
        recompute_advantages: Whether to estimate them again before each epoch.
        delay: Each gradient is applied this many optimiser steps late.
        lag: Each batch is learnt from this many updates late, so the policy that collected it is
            that many updates old. Ratios stay relative to that policy.
        penalties: Functions `(agent, minibatch)` by name. Each gives a scalar that joins `loss`.
    """

    @checked
    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        epochs: Count = 4,
        minibatch_size: Count | None = None,
        learning_rate: NonNegative = 1e-3,
        decay: bool = True,
        weight_decay: NonNegative = 0.0,
        gamma: Share = 0.99,
        gae_lambda: Share = 0.95,
        clip: Positive = 0.2,
        entropy_weight: NonNegative = 0.0,
        value_weight: NonNegative = 0.5,
        max_grad_norm: Positive | None = 0.5,
        max_kl: Positive | None = None,
        normalize_returns: bool = True,
        recompute_advantages: bool = False,
        delay: Natural = 0,
        lag: Natural = 0,
        penalties: Penalties | None = None,
    ) -> None:
        super().__init__(actor, critic, gamma, normalize_returns)
        weights = {"entropy_weight": entropy_weight, "value_weight": value_weight}
        self.loss: nn.Module = PPOLoss(self.actor, self.critic, clip=clip, **weights)
        self.penalties = named_functions(penalties)
        self.epochs, self.minibatch_size, self.decay = epochs, minibatch_size, decay
        self.gae_lambda, self.recompute_advantages = gae_lambda, recompute_advantages
        self.max_grad_norm, self.max_kl, self.lag = max_grad_norm, max_kl, lag
        options = {"eps": 1e-5, "weight_decay": weight_decay, "decoupled_weight_decay": True}
        self.optimizer = self._adam(self.parameters(), learning_rate, delay, **options)

    @torch.inference_mode(False)
    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Metrics:
        rollout = self.read(batch)
        if self.lag:
            self.lagging.append(rollout.clone())  # a collector may write over its batch
            rollout = self.latest = self.lagging.pop(0) if len(self.lagging) > self.lag else None
            if rollout is None:
                return {}
        if self.decay:
            self.decay_rates(progress)
        metrics = as_floats(self._learn(rollout))
        if not math.isfinite(metrics["grad_norm"]):
            raise FloatingPointError(
                "PPO's gradient is not finite, so it was not applied: the batch holds NaN, or "
                "learning_rate is too high"
            )
        return {"learning_rate": float(self.optimizers[0].param_groups[0]["lr"]), **metrics}

    @stage("learning")
    def _learn(self, rollout: TensorDictBase) -> dict[str, Any]:
        self._estimate(rollout)
        figures = self._optimize(rollout)
        self.update_normalizers(rollout)
        return figures

    @stage("ppo")
    @torch.enable_grad()
    def _optimize(self, rollout: TensorDictBase) -> dict[str, Any]:
        """Take the gradient steps, and return the means of what the loss reported."""
        records: list[Terms] = []
        stops: list[Tensor] = []
        for epoch in range(self.epochs):
            if epoch and self.recompute_advantages:
                self._estimate(rollout)
            for minibatch in self.minibatches(rollout, self.minibatch_size):
                loss, terms = total_loss(self, minibatch)
                if self.max_kl is not None:
                    is_over = _kl(terms) > self.max_kl
                    if not is_over.is_cpu and can_skip(self.optimizers):
                        # To leave the loop, a GPU would have to wait. So its later steps are void.
                        stops.append(stops[-1] | is_over if stops else torch.zeros_like(is_over))
                    elif records and is_over:
                        return means([*records, terms]) | {"gradient_steps": len(records)}
                norm = gradient_step(self.optimizers, loss, self.max_grad_norm, *stops[-1:])
                records.append(terms | {"grad_norm": norm})
        if stops:
            return means_until_stopped(records, stops)
        return means(records) | {"gradient_steps": len(records)}

    @torch.no_grad()
    def _estimate(self, rollout: TensorDictBase) -> None:
        ratio = None
        if self.lag:
            log_ratio = adapter.log_prob(self.actor, rollout) - rollout["action_log_prob"]
            ratio = (log_ratio * policy_weight(rollout)).exp()
        self.estimate_advantages(rollout, self.gae_lambda, ratio)


def _kl(terms: Terms) -> Tensor:
    if (kl := terms.get("kl", terms.get("kl_approx"))) is None:  # the second is TorchRL's name
        raise ValueError(f"max_kl needs a loss that gives 'kl', and this one gives {[*terms]}")
    return kl
