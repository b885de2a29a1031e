"""Proximal policy optimisation (Schulman et al. 2017)."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..backends.cpu.epochs import FlatEpochs
from ..checks import check_count, check_number
from ..networks.linearization import Linearization
from ..networks.stages import ByParameter
from .agent import Agent, Metrics, apply_gradients, as_floats, gradients_of
from .losses import CLIPPED_STATISTICS, clipped_gradient, clipped_loss
from .rollout import (
    Steps,
    choices,
    distribution,
    is_built_in,
    log_probabilities,
    minibatches,
    network_inputs,
)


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
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        epochs: int = 4,
        minibatch_size: int | None = None,
        learning_rate: float = 1e-3,
        decay: bool = True,
        weight_decay: float = 0.0,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip: float = 0.2,
        entropy_weight: float = 0.0,
        value_weight: float = 0.5,
        max_grad_norm: float | None = 0.5,
        max_kl: float | None = None,
        normalize_returns: bool = True,
        recompute_advantages: bool = False,
        delay: int = 0,
        lag: int = 0,
    ) -> None:
        super().__init__(actor, critic, gamma, normalize_returns)
        check_count("epochs", epochs)
        check_count("delay", delay, 0)
        check_count("lag", lag, 0)
        check_number("gae_lambda", gae_lambda, 0, 1)
        check_number("learning_rate", learning_rate)
        check_number("weight_decay", weight_decay)
        check_number("clip", clip, above=True)
        check_number("entropy_weight", entropy_weight)
        check_number("value_weight", value_weight)
        if minibatch_size is not None:
            check_count("minibatch_size", minibatch_size)
        for name, limit in (("max_grad_norm", max_grad_norm), ("max_kl", max_kl)):
            if limit is not None:
                check_number(name, limit, above=True)
        self._epochs, self._minibatch_size, self._decay = epochs, minibatch_size, decay
        self._gae_lambda, self._recompute, self._lag = gae_lambda, recompute_advantages, lag
        self._clip, self._entropy_weight, self._value_weight = clip, entropy_weight, value_weight
        self._max_grad_norm, self._max_kl = max_grad_norm, max_kl
        parameters = [*self.actor.parameters(), *self.critic.parameters()]
        options = {"eps": 1e-5, "weight_decay": weight_decay, "decoupled_weight_decay": True}
        self._adam(parameters, learning_rate, delay, **options)

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Metrics:
        self._waiting.append(self._read(batch))
        if len(self._waiting) <= self._lag:
            return {}
        steps = self.latest = self._waiting.pop(0)
        if self._decay:
            self._decay_rates(progress)

        flat = FlatEpochs.of(self.optimizers[0], steps, self.actor, self.critic)
        records, norms = [], []
        for epoch in range(self._epochs):
            if epoch == 0 or self._recompute:
                self._estimate(steps, self._gae_lambda, self._lag_ratio(steps), again=epoch > 0)
            seen, taken = self._epoch(steps, flat, is_first=epoch == 0)
            records.append(seen)
            norms.append(taken)
            is_last = epoch + 1 == self._epochs or len(taken) < len(seen)  # as past max_kl
            if flat is not None and (is_last or self._recompute):
                flat.store()
            if is_last:
                break
        self._update_normalizers(steps, self.actor, self.critic)

        means = zip((*CLIPPED_STATISTICS, "value_loss"), torch.cat(records).mean(0), strict=True)
        metrics = as_floats({**dict(means), "grad_norm": torch.cat(norms).mean()})
        if not math.isfinite(float(metrics["grad_norm"])):
            raise FloatingPointError(
                "PPO's gradient is not finite, so it was not applied: the batch holds NaN, or "
                "learning_rate is too high"
            )
        rate = self.optimizers[0].param_groups[0]["lr"]
        return {**metrics, "learning_rate": rate, "gradient_steps": sum(map(len, norms))}

    def _epoch(
        self, steps: Steps, flat: FlatEpochs | None, is_first: bool
    ) -> tuple[Tensor, Tensor]:
        """Each minibatch's statistics and value loss, and the gradient norm of each step taken."""
        optimizer, size, max_kl = self.optimizers[0], self._minibatch_size, self._max_kl
        if flat is not None:
            loss = self._clip, self._entropy_weight, self._value_weight
            return flat.ppo(steps, size, loss, self._max_grad_norm, max_kl, is_first)

        # Shuffling copies every entry, so those that only the estimate needs are dropped.
        spent = {("next", "observation"), "reward", "terminated"}
        needed = {key: value for key, value in steps.items() if key not in spent}
        records, norms = [], []
        for minibatch in minibatches(needed, size, self._is_recurrent):
            gradients, statistics = self._actor_gradients(minibatch)
            of_critic, value_loss = self._critic_gradients(minibatch, self._value_weight)
            records.append(torch.cat([statistics, value_loss.view(1)]))
            if max_kl is not None and (norms or not is_first) and statistics[2] > max_kl:
                break
            for parameter, gradient in of_critic.items():
                shared = gradients.get(parameter)
                gradients[parameter] = gradient if shared is None else shared + gradient
            norms.append(apply_gradients(optimizer, gradients, self._max_grad_norm))
        return torch.stack(records), torch.stack(norms) if norms else records[0].new_zeros(0)

    @torch.no_grad()
    def _lag_ratio(self, steps: Steps) -> Tensor | None:
        if not self._lag:
            return None
        log_ratio = log_probabilities(self.actor, steps) - steps["log_prob"]
        return (log_ratio * steps["weight"]).exp()

    def _actor_gradients(self, steps: Steps) -> tuple[ByParameter, Tensor]:
        actor, made = self.actor, choices(self.actor, steps)
        if is_built_in(actor):
            network = Linearization(actor.network)
            outputs = network(*network_inputs(actor, steps))
            d_outputs, statistics = clipped_gradient(
                actor.family, outputs, made, self._clip, self._entropy_weight
            )
            return network.pull(d_outputs), statistics
        with torch.enable_grad():
            now = distribution(actor, steps)
            loss, statistics = clipped_loss(now, made, self._clip, self._entropy_weight)
            return gradients_of(loss, actor), statistics
