"""A one-step actor-critic that learns at every env step (Sutton and Barto 2018, section 13.5)."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..checks import Natural, NonNegative, Positive, Share, checked
from ..delay import StepLearner
from ..networks.modules import Actor, Critic
from ..networks.network import AppendLogStd
from ..readout import as_floats
from .advantages import standardised
from .agent import Agent, Metrics
from .losses import entropy_of
from .rollout import policy_weight

Record = dict[str, Tensor]


class OnlineActorCritic(Agent):
    """Steps three optimisers after every transition: the encoder's, the policy's and the critic's.

    The encoder is the actor's hidden layers, and the policy is its output layer. All gradients are
    taken before any optimiser steps. The envs form the minibatch, so use a few dozen.

    Args:
        decay: Whether the three rates fall linearly to zero over training.
        max_grad_norm: The limit on each optimiser's own gradient.
        delay: Each gradient is applied this many env steps late.
    """

    steps_per_update = 1

    @checked
    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        encoder_rate: NonNegative = 3e-4,
        policy_rate: NonNegative = 1e-3,
        critic_rate: NonNegative = 2e-3,
        decay: bool = True,
        gamma: Share = 0.98,
        entropy_weight: NonNegative = 0.01,
        max_grad_norm: Positive | None = 0.5,
        normalize_returns: bool = True,
        delay: Natural = 0,
    ) -> None:
        super().__init__(actor, critic, gamma, normalize_returns)
        if (type(actor), type(critic)) != (Actor, Critic):
            raise ValueError(
                "OnlineActorCritic takes networks from make_actor and make_critic. For models of "
                "your own, write the loss and give it to StepLearner"
            )
        if self.actor.initial_state(1) or self.critic.initial_state(1):
            raise ValueError(
                "OnlineActorCritic can't train a memory: its gradient reaches back only one step. "
                "Use PPO or TRPO with a recurrent network"
            )
        layers = list(self.actor.network.layers)
        head = len(layers) - (2 if isinstance(layers[-1], AppendLogStd) else 1)
        for part, rate in (
            (nn.ModuleList(layers[:head]), encoder_rate),
            (nn.ModuleList(layers[head:]), policy_rate),
            (self.critic, critic_rate),
        ):
            if not list(part.parameters()):
                raise ValueError("OnlineActorCritic needs an actor with a hidden layer to encode")
            self.optimizers.append(self._adam(part.parameters(), rate, delay, eps=1e-5))
        self._decay, self._entropy_weight = decay, entropy_weight
        self._max_grad_norm = max_grad_norm  # a run records it
        self._learner = StepLearner(self._loss, self.optimizers, max_grad_norm=max_grad_norm)

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Metrics:
        if batch.shape[-1] != 1:
            raise ValueError(f"OnlineActorCritic takes one step a batch, not {batch.shape[-1]}")
        rollout = self.read(batch)
        if self._decay:
            self.decay_rates(progress)
        self.estimate_advantages(rollout, gae_lambda=0.0)
        self._steps = rollout.exclude("next", "collector")[:, 0]
        self._learner.start({"weight": policy_weight(self._steps)})
        stats = self._learner.step({"target": rollout["value_target"][:, 0, 0]})
        self.update_normalizers(rollout)
        names = ("encoder_grad_norm", "policy_grad_norm", "critic_grad_norm")
        norms = dict(zip(names, stats.grad_norms, strict=True))
        return as_floats({"loss": stats.losses[0], **norms})

    def _loss(self, previous: Record, current: Record) -> Tensor:
        """δ² − δ log π(a | s) − β H, where the TD error δ is a constant in the second term."""
        steps, weight, head = self._steps, previous["weight"], self.actor.head
        actor, critic = self.actor.network, self.critic.network
        error = current["target"] - critic(critic.read(steps)[None])[0].view(-1)
        mask = None if head.mask_key is None else steps[head.mask_key]
        policy = head.distribution(head.masked(actor(actor.read(steps)[None])[0][0], mask))
        with torch.no_grad():
            advantage = standardised(error, weight) if len(error) > 1 else error.clone()
        log_prob = policy.log_prob(steps["action"])
        entropy = entropy_of(policy, log_prob, (log_prob - log_prob.detach()).exp())
        return error.square() - weight * (advantage * log_prob + self._entropy_weight * entropy)
