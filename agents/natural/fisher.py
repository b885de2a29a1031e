"""Products with a policy's Fisher information matrix, which is never formed."""

from collections.abc import Callable, Iterable, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from ..algorithms.rollout import policy_weight, read_rollout
from ..checks import NonNegative, checked
from ..networks import adapter
from ..networks.modules import Actor
from ..seam import stage
from .divergence import detached, mean_kl
from .unfused import Unfused, at_minimum


class Fisher:
    """`Fisher(model, lambda: dist, damping) @ v` is (F + damping I) v, exactly.

    F is the Hessian of KL(old, new) at new = old, averaged over the distribution's `batch_shape`,
    with each sample counting by `weight` if given. `v` is flat, in the order of
    `model.parameters()`. The function is called once, here, so build a new operator when the
    weights change. The model may hold `nn.LSTM`, `nn.GRU` or `nn.RNN`, on any device: it is not
    changed, and neither are its `.grad` or any backend flag.
    """

    @checked
    def __init__(
        self,
        model: nn.Module,
        distribution: Callable[[], Distribution],
        damping: NonNegative = 0.0,
        *,
        weight: Tensor | None = None,
    ) -> None:
        self._parameters, self._damping = list(model.parameters()), damping
        self._trainable = [p for p in self._parameters if p.requires_grad]
        with torch.enable_grad():
            with Unfused(), at_minimum():
                new = distribution()
            if not isinstance(new, Distribution):
                raise TypeError(
                    f"the function must return a Distribution, not {type(new).__name__}"
                )
            kl = mean_kl(detached(new), new, weight)
            if not (kl.requires_grad and self._trainable):
                raise ValueError(
                    "the distribution does not depend on the model's parameters. Run the model "
                    "inside the function, and not under torch.no_grad()"
                )
            slopes = torch.autograd.grad(kl, self._trainable, create_graph=True, allow_unused=True)
        pairs = zip(self._trainable, slopes, strict=True)
        self._slopes = {p: slope for p, slope in pairs if slope is not None and slope.requires_grad}

    @staticmethod
    @checked
    def of_actor(actor: Actor, batch: TensorDictBase, damping: NonNegative = 0.0) -> "Fisher":
        """The operator of a built-in actor on a collector's batch, with no double backward."""
        rollout = read_rollout(batch, actor)
        return policy_fisher(actor, rollout, policy_weight(rollout), damping)

    def __matmul__(self, vector: Tensor) -> Tensor:
        tangents = unflatten(self._parameters, vector.detach())
        product = flatten(self._parameters, self._product(tangents))
        return product.add_(vector.detach(), alpha=self._damping) if self._damping else product

    @stage("product")
    def _product(self, tangents: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        found = torch.autograd.grad(
            list(self._slopes.values()),
            self._trainable,
            [tangents[parameter] for parameter in self._slopes],
            retain_graph=True,
            materialize_grads=True,
        )
        return dict(zip(self._trainable, found, strict=True))


@stage("fisher")
def policy_fisher(
    actor: nn.Module, steps: TensorDictBase, weight: Tensor, damping: float
) -> Fisher:
    """The operator of any actor, on a rollout or some of its steps."""
    return Fisher(actor, lambda: adapter.distribution(actor, steps), damping, weight=weight)


def flatten(parameters: Iterable[Tensor], parts: Mapping[Tensor, Tensor]) -> Tensor:
    """One vector in the order of `parameters`, with zeros for frozen or missing ones."""
    return torch.cat(
        [
            parts[p].reshape(-1) if p.requires_grad and p in parts else p.new_zeros(p.numel())
            for p in parameters
        ]
    )


def unflatten(parameters: Iterable[Tensor], vector: Tensor) -> dict[Tensor, Tensor]:
    parameters = list(parameters)
    sizes = [p.numel() for p in parameters]
    if vector.shape != (sum(sizes),):
        raise ValueError(
            f"the vector must be flat, with one entry for each of the model's {sum(sizes)} "
            f"parameters, not of shape {tuple(vector.shape)}"
        )
    pieces = zip(parameters, vector.split(sizes), strict=True)
    return {p: piece.to(p.dtype).reshape(p.shape) for p, piece in pieces}
