"""The losses of PPO and TRPO, as TorchRL loss modules.

A loss maps a minibatch to a TensorDict. Its entries that start with `loss` are summed and
minimised, and all are logged. The networks are held as they are, not made functional, so a loss
follows every change of their masks and shapes.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.objectives import LossModule

from ..networks import adapter
from ..networks.modules import LOG_PROB_KEY
from .rollout import policy_weight, weighted_mean

Terms = dict[str, Tensor]
Penalties = Mapping[str, Callable[[Any, TensorDictBase], Tensor]]

# Beside the loss's own entries, by PPO or TRPO.
_LOGGED = {"kl", "value_loss", "learning_rate", "grad_norm", "gradient_steps", "accepted"}


class Samples(NamedTuple):
    """What a policy objective needs of each step, with the batch shape of the distribution."""

    action: Tensor
    log_prob: Tensor  # under the policy that collected it
    advantage: Tensor
    weight: Tensor

    @classmethod
    def of(cls, steps: TensorDictBase) -> Self:
        log_prob, advantage = steps[LOG_PROB_KEY].detach(), steps["advantage"].detach()
        return cls(steps["action"], log_prob, advantage.view_as(log_prob), policy_weight(steps))


class PPOLoss(LossModule):
    """−min(r A, clip(r, 1 ± ε) A) − β H + c (V − target)² (Schulman et al. 2017)."""

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        clip: float,
        entropy_weight: float,
        value_weight: float,
    ) -> None:
        super().__init__()
        self.actor, self.critic = actor, critic
        self.clip, self.entropy_weight, self.value_weight = clip, entropy_weight, value_weight

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:  # pyright: ignore[reportIncompatibleMethodOverride]
        action, old_log_prob, advantage, weight = Samples.of(minibatch)
        policy = adapter.distribution(self.actor, minibatch)
        log_prob = policy.log_prob(action)
        log_ratio = log_prob - old_log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)

        policy_loss = -weighted_mean(torch.minimum(ratio * advantage, clipped * advantage), weight)
        entropy = weighted_mean(entropy_of(policy, log_prob, ratio), weight)
        value_loss = value_error(self.critic, minibatch)
        return TensorDict(
            loss_objective=policy_loss,
            loss_entropy=-self.entropy_weight * entropy,
            loss_critic=self.value_weight * value_loss,
            policy_loss=policy_loss.detach(),
            value_loss=value_loss.detach(),
            entropy=entropy.detach(),
            kl=weighted_mean((ratio - 1 - log_ratio).detach(), weight),
            clip_fraction=weighted_mean(clipped != ratio, weight),
        )


class TRPOLoss(LossModule):
    """TRPO's surrogate, −mean(r A) − β H (Schulman et al. 2015).

    It reads the actor's inputs, `action`, `action_log_prob` and `advantage`, leaves out steps
    marked `forced`, and writes `loss_objective`.
    """

    def __init__(self, actor: nn.Module, *, entropy_weight: float = 0.0) -> None:
        super().__init__()
        self.actor, self.entropy_weight = actor, entropy_weight

    def objective(self, distribution: Distribution, choices: Samples) -> Tensor:
        """The quantity to raise, which is minus the loss."""
        log_prob = distribution.log_prob(choices.action)
        ratio = (log_prob - choices.log_prob).exp()
        gain = ratio * choices.advantage
        if self.entropy_weight:
            gain = gain + self.entropy_weight * entropy_of(distribution, log_prob, ratio)
        return weighted_mean(gain, choices.weight)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        policy = adapter.distribution(self.actor, tensordict)
        return TensorDict(loss_objective=-self.objective(policy, Samples.of(tensordict)))


def value_error(critic: nn.Module, steps: TensorDictBase) -> Tensor:
    """The mean of (V − target)²."""
    return (adapter.value(critic, steps) - steps["value_target"]).square().mean()


def entropy_of(policy: Distribution, log_prob: Tensor, ratio: Tensor) -> Tensor:
    try:
        return policy.entropy()
    except NotImplementedError:
        # An importance-sampled estimate, for distributions such as a squashed Gaussian.
        return -ratio * log_prob


def named_functions(penalties: Penalties | None) -> dict[str, Any]:
    found = {} if penalties is None else penalties
    if not (isinstance(found, Mapping) and all(map(callable, found.values()))):
        raise ValueError(f"penalties must map names to functions, as in {{'l1': f}}, not {found!r}")
    return dict(found)


def total_loss(agent: Any, minibatch: TensorDictBase) -> tuple[Tensor, Terms]:
    """`agent.loss` plus each of `agent.penalties`, and the figures to log."""
    terms = {name: term.mean() for name, term in agent.loss(minibatch).items()}
    parts = [term for name, term in terms.items() if name.startswith("loss")]
    if not parts:
        raise ValueError(f"agent.loss must give an entry that starts with 'loss', not {[*terms]}")
    fresh = adapter.with_outputs(agent.actor, minibatch) if agent.penalties else None
    for name, penalty in agent.penalties.items():
        term = penalty(agent, fresh)
        if not (isinstance(term, Tensor) and term.numel() == 1):
            found = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
            raise ValueError(f"the penalty {name!r} must give a scalar tensor, not {found}")
        if name in terms or name in _LOGGED:
            raise ValueError(f"the agent already logs {name!r}: give the penalty another name")
        terms[name] = term.reshape(()).to(agent.device)
        parts.append(terms[name])
    return reduce(torch.add, parts), {name: term.detach() for name, term in terms.items()}
