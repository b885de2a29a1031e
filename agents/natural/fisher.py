"""Products with a policy's Fisher information matrix, which is never formed."""

from collections.abc import Callable, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from ..algorithms.rollout import Steps, network_inputs, read_steps
from ..backends.cuda.replay import recorded
from ..checks import check_number
from ..networks.linearization import Linearization
from ..networks.modules import Actor
from .divergence import detached, mean_kl
from .unfused import Unfused


class Fisher:
    """`Fisher(model, lambda: dist, damping) @ v` is (F + damping I) v, exactly.

    F is the Hessian of KL(old, new) at new = old, averaged over the distribution's `batch_shape`,
    with each sample counting by `weight` if given. `v` is flat, in the order of
    `model.parameters()`. The function is called once, here, so build a new operator when the
    weights change. The model may hold `nn.LSTM`, `nn.GRU` or `nn.RNN`, on any device: it is not
    changed, and neither are its `.grad` or any backend flag.
    """

    def __init__(
        self,
        model: nn.Module,
        distribution: Callable[[], Distribution],
        damping: float = 0.0,
        *,
        weight: Tensor | None = None,
    ) -> None:
        check_number("damping", damping)
        self._model, self._damping = model, damping
        self._trainable = [p for p in model.parameters() if p.requires_grad]
        with torch.enable_grad():
            with Unfused():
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
    def of_actor(actor: Actor, batch: TensorDictBase, damping: float = 0.0) -> "Fisher":
        """The operator of a built-in actor on a collector's batch, with no double backward."""
        steps = read_steps(batch, actor, actor)
        return LinearizedFisher.of_steps(actor, steps, steps["weight"], damping)

    def __matmul__(self, vector: Tensor) -> Tensor:
        product = flatten(self._model, self._product(unflatten(self._model, vector.detach())))
        return product.add_(vector.detach(), alpha=self._damping) if self._damping else product

    def _product(self, tangents: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        found = torch.autograd.grad(
            list(self._slopes.values()),
            self._trainable,
            [tangents[parameter] for parameter in self._slopes],
            retain_graph=True,
            materialize_grads=True,
        )
        return dict(zip(self._trainable, found, strict=True))


class LinearizedFisher(Fisher):
    """F v = Jᵀ M J v, where M is the closed-form Fisher of the outputs of a built-in actor."""

    def __init__(
        self, actor: Actor, network: Linearization, outputs: Tensor, weight: Tensor, damping: float
    ) -> None:
        check_number("damping", damping)
        self._model, self._damping = actor, damping
        self._family, self._network, self._outputs = actor.family, network, outputs
        self._share = (weight / weight.sum().clamp(min=1)).unsqueeze(-1)
        self._products = 0
        self._replay: Callable[[Tensor], Tensor] | None = None

    @staticmethod
    def of_steps(actor: Actor, steps: Steps, weight: Tensor, damping: float) -> "LinearizedFisher":
        network = Linearization(actor.network)
        outputs = network(*network_inputs(actor, steps))
        return LinearizedFisher(actor, network, outputs, weight, damping)

    def __matmul__(self, vector: Tensor) -> Tensor:
        vector = vector.detach()
        if not (self._outputs.is_cuda and self._network.is_written_out):
            return super().__matmul__(vector)
        unflatten(self._model, vector)  # a replay would broadcast a vector of the wrong shape
        self._products += 1
        if self._products == 2:  # the first product warms up, and may be the only one
            self._replay = recorded(super().__matmul__, vector.to(self._outputs.dtype))
        return (self._replay or super().__matmul__)(vector)

    def _product(self, tangents: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        moved = self._network.push(
            {p: t if p.requires_grad else t * 0 for p, t in tangents.items()}
        )
        return self._network.pull(self._family.metric(self._outputs, moved) * self._share)


def flatten(model: nn.Module, parts: Mapping[Tensor, Tensor]) -> Tensor:
    """One vector in the order of `model.parameters()`, with zeros for frozen or missing ones."""
    return torch.cat(
        [
            parts[p].reshape(-1) if p.requires_grad and p in parts else p.new_zeros(p.numel())
            for p in model.parameters()
        ]
    )


def unflatten(model: nn.Module, vector: Tensor) -> dict[Tensor, Tensor]:
    parameters = list(model.parameters())
    sizes = [p.numel() for p in parameters]
    if vector.shape != (sum(sizes),):
        raise ValueError(
            f"the vector must be flat, with one entry for each of the model's {sum(sizes)} "
            f"parameters, not of shape {tuple(vector.shape)}"
        )
    pieces = zip(parameters, vector.split(sizes), strict=True)
    return {p: piece.to(p.dtype).reshape(p.shape) for p, piece in pieces}
