"""The policy objectives of PPO and TRPO, as functions of a distribution and the choices made."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.objectives import LossModule

from ..backends.cpu.clipped import clipped_gradient_compiled
from ..backends.cpu.launch import compiled_for
from ..networks.heads import Family
from ..networks.modules import LOG_PROB_KEY
from .rollout import Choices, weighted_mean

CLIPPED_STATISTICS = ("policy_loss", "entropy", "kl", "clip_fraction")


def clipped_loss(
    distribution: Distribution, choices: Choices, clip: float, entropy_weight: float
) -> tuple[Tensor, Tensor]:
    """−min(r A, clip(r, 1 ± ε) A) − β H (Schulman et al. 2017), and the `CLIPPED_STATISTICS`."""
    log_prob = distribution.log_prob(choices.action)
    log_ratio = log_prob - choices.log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)
    terms = (
        -torch.minimum(ratio * choices.advantage, clipped * choices.advantage),
        _entropy(distribution, log_prob, ratio),
        ratio - 1 - log_ratio,
        (clipped != ratio).to(ratio.dtype),
    )
    means = torch.stack([weighted_mean(term, choices.weight) for term in terms])
    return means[0] - entropy_weight * means[1], means.detach()


def clipped_gradient(
    family: Family, outputs: Tensor, choices: Choices, clip: float, entropy_weight: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `clipped_loss` with respect to a network's outputs, and its statistics."""
    if fits_kernel(family, choices.action) and compiled_for(outputs):
        return clipped_gradient_compiled(outputs, *choices, clip, entropy_weight)
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        loss, statistics = clipped_loss(family.distribution(outputs), choices, clip, entropy_weight)
        return torch.autograd.grad(loss, outputs)[0], statistics


def fits_kernel(family: Family, action: Tensor) -> bool:
    """Whether the compiled gradient serves these actions, which are [time, env, ...]."""
    if action.is_floating_point():
        return family.name == "gaussian"
    return family.name == "categorical" and action.ndim == 2


class TRPOLoss(LossModule):
    """TRPO's surrogate, −mean(r A) − β H, as a TorchRL loss (Schulman et al. 2015).

    It reads the actor's inputs, `action`, `action_log_prob` and `advantage`, leaves out steps
    marked `forced`, and writes `loss_objective`. The actor is held as it is, not made functional,
    so the loss follows every change of its masks and shapes.
    """

    def __init__(self, actor: nn.Module, *, entropy_weight: float = 0.0) -> None:
        super().__init__()
        self.actor, self.entropy_weight = actor, entropy_weight

    def objective(self, distribution: Distribution, choices: Choices) -> Tensor:
        """The quantity to raise, which is minus the loss."""
        log_prob = distribution.log_prob(choices.action)
        ratio = (log_prob - choices.log_prob).exp()
        gain = ratio * choices.advantage
        if self.entropy_weight:
            gain = gain + self.entropy_weight * _entropy(distribution, log_prob, ratio)
        return weighted_mean(gain, choices.weight)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        distribution = self.actor.get_dist(tensordict.clone(recurse=False))  # pyright: ignore[reportCallIssue]
        log_prob = tensordict[LOG_PROB_KEY].detach()
        forced = tensordict.get("forced", torch.zeros_like(log_prob, dtype=torch.bool))
        advantage, weight = tensordict["advantage"].detach(), (~forced).to(log_prob.dtype)
        made = Choices(
            tensordict["action"], log_prob, advantage.view_as(log_prob), weight.view_as(log_prob)
        )
        return TensorDict({"loss_objective": -self.objective(distribution, made)})


def _entropy(distribution: Distribution, log_prob: Tensor, ratio: Tensor) -> Tensor:
    try:
        return distribution.entropy()
    except NotImplementedError:
        # An importance-sampled estimate, for distributions such as a squashed Gaussian.
        return -ratio * log_prob
