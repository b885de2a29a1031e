"""Trust-region policy optimisation (Schulman et al. 2015)."""

from dataclasses import asdict, replace

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..backends.cpu.epochs import FlatEpochs
from ..checks import check_count, check_number
from ..natural.fisher import Fisher, LinearizedFisher, flatten
from ..natural.trust_region import TrustRegion, TrustRegionStep, search
from ..networks.linearization import Linearization
from .agent import Agent, Metrics, apply_gradients, as_floats
from .losses import TRPOLoss
from .rollout import (
    Steps,
    as_one_step,
    choices,
    distribution,
    is_built_in,
    is_recurrent,
    minibatches,
    network_inputs,
    select,
)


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
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        max_kl: float = TrustRegion.max_kl,
        damping: float = TrustRegion.damping,
        cg_steps: int = TrustRegion.cg_steps,
        line_search: bool = TrustRegion.line_search,
        backtracks: int = TrustRegion.backtracks,
        backtrack_ratio: float = TrustRegion.backtrack_ratio,
        fisher_fraction: float = 1.0,
        entropy_weight: float = 0.0,
        critic_epochs: int = 4,
        minibatch_size: int | None = None,
        learning_rate: float = 2e-3,
        decay: bool = True,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        normalize_returns: bool = True,
        delay: int = 0,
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
        check_number("fisher_fraction", fisher_fraction, 0, 1, above=True)
        check_number("entropy_weight", entropy_weight)
        check_number("learning_rate", learning_rate)
        check_number("gae_lambda", gae_lambda, 0, 1)
        check_count("critic_epochs", critic_epochs)
        if minibatch_size is not None:
            check_count("minibatch_size", minibatch_size)
        self.loss = TRPOLoss(self.actor, entropy_weight=entropy_weight)
        self._region = TrustRegion(
            max_kl=max_kl,
            damping=damping,
            cg_steps=cg_steps,
            line_search=line_search,
            backtracks=backtracks,
            backtrack_ratio=backtrack_ratio,
        )
        self._fisher_fraction, self._gae_lambda, self._decay = fisher_fraction, gae_lambda, decay
        self._critic_epochs, self._minibatch_size = critic_epochs, minibatch_size
        self._adam(self.critic.parameters(), learning_rate, eps=1e-5)

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Metrics:
        steps = self.latest = self._read(batch)
        region = self._region
        if self._decay:
            self._decay_rates(progress)
            region = replace(region, max_kl=region.max_kl * max(1 - progress, 1e-3))
        self._estimate(steps, self._gae_lambda)
        value_loss = self._fit_critic(steps)
        step = self._improve_actor(steps, region)
        # A step that failed leaves the actor as it was, down to its normaliser.
        self._update_normalizers(steps, self.critic, *([self.actor] if step.accepted else []))
        metrics: Metrics = {**asdict(step), **as_floats({"value_loss": value_loss})}
        metrics["accepted"] = float(step.accepted)
        return {name: value for name, value in metrics.items() if value is not None}

    def _fit_critic(self, steps: Steps) -> Tensor:
        epochs, size = range(self._critic_epochs), self._minibatch_size
        if flat := FlatEpochs.of(self.optimizers[0], steps, self.critic):
            loss = torch.cat([flat.critic(steps, size) for _ in epochs]).mean()
            flat.store()
            return loss
        wanted = {*self.critic.in_keys, "target", "keep", "done"}
        needed = {key: value for key, value in steps.items() if key in wanted}
        losses = []
        for _ in epochs:
            for minibatch in minibatches(needed, size, is_recurrent(self.critic)):
                gradients, loss = self._critic_gradients(minibatch)
                apply_gradients(self.optimizers[0], gradients, None)
                losses.append(loss)
        return torch.stack(losses).mean()

    def _improve_actor(self, steps: Steps, region: TrustRegion) -> TrustRegionStep:
        actor, made, sample = self.actor, choices(self.actor, steps), self._fisher_sample(steps)
        weight = choices(actor, sample).weight
        if not is_built_in(actor):
            return region.step(
                actor,
                lambda: distribution(actor, steps),
                lambda now: self.loss.objective(now, made),
                weight=made.weight,
                fisher=Fisher(
                    actor, lambda: distribution(actor, sample), region.damping, weight=weight
                ),
            )

        inputs, network = network_inputs(actor, steps), Linearization(actor.network)
        outputs = network(*inputs)
        with torch.enable_grad():
            leaf = outputs.clone().requires_grad_()
            objective = self.loss.objective(actor.family.distribution(leaf), made)
            gradient = flatten(actor, network.pull(torch.autograd.grad(objective, leaf)[0]))
        old = actor.family.distribution(outputs)
        if sample is not steps:
            network = Linearization(actor.network)
            outputs = network(*network_inputs(actor, sample))
        return search(
            region,
            actor,
            gradient,
            LinearizedFisher(actor, network, outputs, weight, region.damping),
            old,
            lambda: actor.family.distribution(Linearization(actor.network, False)(*inputs)),
            lambda now: self.loss.objective(now, made),
            made.weight,
        )

    def _fisher_sample(self, steps: Steps) -> Steps:
        if self._fisher_fraction == 1:
            return steps
        if not is_recurrent(self.actor):
            steps = as_one_step(steps)
        columns = steps["done"].shape[1]
        count = max(round(self._fisher_fraction * columns), 1)
        return select(steps, torch.randperm(columns, device=self.device)[:count])
