"""Epochs of Adam steps on small feed-forward networks, with no torch call between steps.

At a minibatch of 64, torch's calls cost several times what the arithmetic does. So the weights and
Adam's moments are copied into flat arrays, trained there by the kernels, and copied back. The
loops in `ppo.py` and `trpo.py` are the plain forms, and draw the same minibatches.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from ...algorithms.losses import CLIPPED_STATISTICS, fits_kernel
from ...algorithms.rollout import Choices, Steps, is_built_in, shuffled
from ...networks.on_arrays import ArrayNetwork
from .adam import adam_step, clip_norm
from .chain import joined, parted
from .clipped import clipped_gradient_of_arrays

_MOMENTS = ("exp_avg", "exp_avg_sq")
_KL = CLIPPED_STATISTICS.index("kl")


class _Trained(NamedTuple):
    """A network, with its share of the flat arrays."""

    network: ArrayNetwork
    weights: np.ndarray
    gradient: np.ndarray

    def inputs(self, steps: Steps) -> np.ndarray:
        return self.network.inputs(steps["observation"].flatten(0, 1))

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.network.set_weights(self.weights)
        return self.network.forward(x)

    def backward(self, d_outputs: np.ndarray) -> None:
        self.network.backward(d_outputs, self.gradient)

    def regress(self, x: np.ndarray, target: np.ndarray, weight: float) -> float:
        """Find the gradient of `weight` × the mean squared error, and return that error."""
        error = self.forward(x)[:, 0] - target
        self.backward((error * np.float32(2 * weight / len(x)))[:, None])
        return float(np.square(error).sum()) / len(x)


class FlatEpochs:
    """Serves for one update. `ppo` and `critic` each run an epoch."""

    def __init__(self, optimizer: Optimizer, networks: Sequence[ArrayNetwork]) -> None:
        group = optimizer.param_groups[0]
        self._parameters = [p for network in networks for p in network.parameters]
        self._states = [optimizer.state[p] for p in self._parameters]
        self._tensors = [self._parameters, *([s[key] for s in self._states] for key in _MOMENTS)]
        self._arrays = [joined(tensors) for tensors in self._tensors]
        self._gradient, self._step = np.empty_like(self._arrays[0]), float(self._states[0]["step"])
        settings = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        self._settings, end = tuple(map(float, settings)), 0
        self._networks: list[_Trained] = []
        for network in networks:
            part = slice(end, end := end + sum(p.numel() for p in network.parameters))
            self._networks.append(_Trained(network, self._arrays[0][part], self._gradient[part]))

    @classmethod
    def of(cls, optimizer: Optimizer, steps: Steps, *modules: Any) -> Self | None:
        """None unless the kernels would do just what the plain loop does."""
        if not _is_plain_adam(optimizer):
            return None
        networks = []
        for module in modules:
            network = ArrayNetwork.of(module.network) if is_built_in(module) else None
            fits = not hasattr(module, "family") or fits_kernel(module.family, steps["action"])
            if network is None or not fits:
                return None
            networks.append(network)
        held = optimizer.param_groups[0]["params"]
        if [id(p) for p in held] != [id(p) for n in networks for p in n.parameters]:
            return None
        return cls(optimizer, networks)

    def ppo(
        self,
        steps: Steps,
        size: int | None,
        loss: tuple[float, float, float],
        max_norm: float | None,
        max_kl: float | None,
        is_first: bool,
    ) -> tuple[Tensor, Tensor]:
        """Each minibatch's statistics and value loss, and the gradient norm of each step taken.

        `loss` is the clip range, the entropy's weight and the value's.
        """
        (actor, critic), (clip, entropy_weight, value_weight) = self._networks, loss
        made = [steps[key].flatten(0, 1).numpy() for key in (*Choices._fields, "target")]
        records, norms = [], []
        for seen, valued, *choices, target in _minibatches(
            steps, size, actor.inputs(steps), critic.inputs(steps), *made
        ):
            d, statistics = clipped_gradient_of_arrays(
                actor.forward(seen), *choices, clip=clip, entropy_weight=entropy_weight
            )
            actor.backward(d)
            records.append((*statistics.tolist(), critic.regress(valued, target, value_weight)))
            if max_kl is not None and (norms or not is_first) and statistics[_KL] > max_kl:
                break
            norms.append(self._take_step(max_norm))
        return torch.tensor(records), torch.tensor(norms)

    def critic(self, steps: Steps, size: int | None) -> Tensor:
        """Each minibatch's mean squared error."""
        (critic,), losses = self._networks, []
        targets = steps["target"].flatten().numpy()
        for x, target in _minibatches(steps, size, critic.inputs(steps), targets):
            losses.append(critic.regress(x, target, 1.0))
            self._take_step(None)
        return torch.tensor(losses)

    @torch.no_grad()
    def store(self) -> None:
        """Copy the weights and the moments back."""
        for tensors, array in zip(self._tensors, self._arrays, strict=True):
            torch._foreach_copy_(tensors, parted(array, tensors))
        for state in self._states:
            state["step"].fill_(self._step)

    def _take_step(self, max_norm: float | None) -> float:
        norm = clip_norm(self._gradient, math.inf if max_norm is None else float(max_norm))
        self._step += 1
        adam_step(*self._arrays, self._gradient, self._step, *self._settings)
        return norm


def _is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether it has taken equally many steps for each parameter, and nobody watches them."""
    if type(optimizer) is not Adam or len(optimizer.param_groups) != 1:
        return False
    group = optimizer.param_groups[0]
    counts = {float(optimizer.state.get(p, {}).get("step", 0)) for p in group["params"]}
    return (
        len(counts) == 1
        and counts != {0}
        and all(
            optimizer.state[p][key].shape == p.shape for p in group["params"] for key in _MOMENTS
        )
        and (group["decoupled_weight_decay"] or not group["weight_decay"])
        and not (group["amsgrad"] or group["maximize"])
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and "step" not in vars(optimizer)  # as after a learning-rate scheduler wraps it
    )


def _minibatches(steps: Steps, size: int | None, *columns: np.ndarray) -> Iterator[list[Any]]:
    frames = steps["done"].numel()
    order, ends = shuffled(frames, frames, size, torch.device("cpu"))
    mixed = [column.take(order.numpy(), 0) for column in columns]
    for start, end in zip([0, *ends], ends, strict=False):
        yield [column[start:end] for column in mixed]
