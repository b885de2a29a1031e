"""An epoch of Adam steps on small feed-forward networks, with no torch call inside it.

At a minibatch of 64, torch's calls cost several times what the arithmetic does. So the weights and
Adam's moments are copied into flat arrays, trained there by the kernels, and copied back. The
loops in `ppo.py` and `trpo.py` are the plain forms, and draw the same minibatches.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from .kernels.adam import adam_step, clip_norm
from .kernels.chain import joined, parted
from .kernels.clipped import clipped_gradient_of_arrays
from .kernels.launch import compiled_for
from .networks.linearization import Linearization
from .networks.stages import ChainStage, LogStdStage
from .objectives import CLIPPED_STATISTICS, fits_kernel
from .steps import Choices, Steps, is_built_in, is_recurrent, shuffled

_MOMENTS = ("exp_avg", "exp_avg_sq")
_KL = CLIPPED_STATISTICS.index("kl")


class _Network:
    """A chain of small layers and perhaps a log σ, with its share of the flat arrays."""

    weights: np.ndarray
    gradient: np.ndarray

    def __init__(self, linearization: Linearization) -> None:
        first, *rest = linearization.stages
        assert isinstance(first, ChainStage)
        self._chain, self._prepared = first.chain, linearization.prepared
        log_std = [stage.log_std for stage in rest if isinstance(stage, LogStdStage)]
        self.parameters = [*first.chain.parameters, *log_std]
        self._has_log_std = bool(log_std)

    def inputs(self, steps: Steps) -> np.ndarray:
        return self._prepared(steps["observation"].flatten(0, 1)).numpy()

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._chain.set_weights(self.weights[: self._chain.size])
        means = self._chain.forward(x)
        if not self._has_log_std:
            return means
        outputs = np.empty((len(x), 2, means.shape[1]), np.float32)
        outputs[:, 0], outputs[:, 1] = means, self.weights[self._chain.size :]
        return outputs.reshape(len(x), -1)

    def backward(self, d: np.ndarray) -> None:
        if self._has_log_std:
            size = d.shape[1] // 2
            np.add.reduce(d[:, size:], out=self.gradient[self._chain.size :])
            d = np.ascontiguousarray(d[:, :size])
        self._chain.backward(d, self.gradient[: self._chain.size])

    def regress(self, x: np.ndarray, target: np.ndarray, weight: float) -> float:
        """Find the gradient of `weight` × the mean squared error, and return that error."""
        error = self.forward(x)[:, 0] - target
        self.backward((error * np.float32(2 * weight / len(x)))[:, None])
        return float(np.vdot(error, error)) / len(x)


class FlatEpoch:
    """Serves for one call of `ppo` or `critic`, after which the optimiser holds the results."""

    def __init__(self, optimizer: Optimizer, networks: Sequence[_Network]) -> None:
        self._networks, group = networks, optimizer.param_groups[0]
        self._parameters = [p for network in networks for p in network.parameters]
        self._states = [optimizer.state[p] for p in self._parameters]
        self._tensors = [self._parameters, *([s[key] for s in self._states] for key in _MOMENTS)]
        self._arrays = [joined(tensors) for tensors in self._tensors]
        self._gradient, self._step = np.empty_like(self._arrays[0]), float(self._states[0]["step"])
        settings = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        self._settings, end = tuple(map(float, settings)), 0
        for network in networks:
            start, end = end, end + sum(p.numel() for p in network.parameters)
            network.weights = self._arrays[0][start:end]
            network.gradient = self._gradient[start:end]

    @classmethod
    def of(cls, optimizer: Optimizer, steps: Steps, *modules: Any) -> Self | None:
        """None unless the kernels would do just what the plain loop does."""
        if not _is_plain_adam(optimizer):
            return None
        networks = []
        for module in modules:
            if not is_built_in(module) or is_recurrent(module):
                return None
            if not compiled_for(module.network.like):
                return None
            linearization = Linearization(module.network)
            kinds = [type(stage) for stage in linearization.stages]
            if kinds not in ([ChainStage], [ChainStage, LogStdStage]):
                return None
            if hasattr(module, "family") and not fits_kernel(module.family, steps["action"]):
                return None
            networks.append(_Network(linearization))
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
        self._store()
        return torch.tensor(records), torch.tensor(norms)

    def critic(self, steps: Steps, size: int | None) -> Tensor:
        """Each minibatch's mean squared error."""
        (critic,), losses = self._networks, []
        targets = steps["target"].flatten().numpy()
        for x, target in _minibatches(steps, size, critic.inputs(steps), targets):
            losses.append(critic.regress(x, target, 1.0))
            self._take_step(None)
        self._store()
        return torch.tensor(losses)

    def _take_step(self, max_norm: float | None) -> float:
        norm = clip_norm(self._gradient, math.inf if max_norm is None else float(max_norm))
        self._step += 1
        adam_step(*self._arrays, self._gradient, self._step, *self._settings)
        return norm

    @torch.no_grad()
    def _store(self) -> None:
        for tensors, array in zip(self._tensors, self._arrays, strict=True):
            torch._foreach_copy_(tensors, parted(array, tensors))
        for state in self._states:
            state["step"].fill_(self._step)


def _is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether it has taken equally many steps for each parameter, and nobody watches them."""
    if type(optimizer) is not Adam or len(optimizer.param_groups) != 1:
        return False
    group = optimizer.param_groups[0]
    counts = {float(optimizer.state.get(p, {}).get("step", 0)) for p in group["params"]}
    return (
        len(counts) == 1
        and counts != {0}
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
