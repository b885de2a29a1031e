"""A network at fixed weights: its outputs, J v and Jᵀ u, without autograd or double backward."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..checks import check_observations
from .network import Network
from .recurrent import State
from .stages import ByParameter, RecurrentStage, stages_for

_ROWS_AT_ONCE = 1024


class Linearization:
    """Call it on a batch once, then `push` and `pull` as often as needed.

    J is the Jacobian of the outputs with respect to the parameters. Masked weights have zero
    columns in it. With `differentiable=False` only the outputs are available.
    """

    def __init__(self, network: Network, differentiable: bool = True) -> None:
        self._network = network
        self._dtype = network.like.dtype
        with torch.no_grad():
            self._normalize = None if network.normalizer is None else network.normalizer.frozen()
            self.stages = stages_for(network.layers, differentiable)
        self.state: State = {}
        # Where nothing is kept, a part of the batch at a time stays in the processor's cache.
        self._in_parts = (
            not differentiable
            and network.like.is_cpu
            and all(
                stage.is_written_out and not isinstance(stage, RecurrentStage)
                for stage in self.stages
            )
        )

    @torch.no_grad()
    def __call__(
        self, observation: Tensor, state: State | None = None, keep: Tensor | None = None
    ) -> Tensor:
        """The outputs of `Network.forward`. The last state is left in `state`."""
        self._axes = observation.shape[:2]
        rows = observation.flatten(0, 1)
        if self._in_parts and len(rows) > _ROWS_AT_ONCE:
            outputs = torch.cat([self.step(part, {}) for part in rows.split(_ROWS_AT_ONCE)])
        else:
            outputs = self._run(rows, state, keep, self._axes[0])
        return outputs.unflatten(0, self._axes)

    @property
    def is_written_out(self) -> bool:
        """Whether `push` and `pull` are fixed dense operations, with no autograd among them."""
        return all(stage.is_written_out for stage in self.stages)

    def step(self, observation: Tensor, state: State) -> Tensor:
        """One time step, with no time axis. The caller turns autograd off."""
        return self._run(observation, state, None, 1)

    @torch.no_grad()
    def push(self, tangents: Mapping[Tensor, Tensor]) -> Tensor:
        """J v: how the outputs move when each parameter moves along its tangent."""
        moved = None
        for stage in self.stages:
            moved = stage.push(moved, tangents)
        assert moved is not None
        return moved.unflatten(0, self._axes)

    @torch.no_grad()
    def pull(self, d_outputs: Tensor) -> ByParameter:
        """Jᵀ u: the gradient of each parameter, given that of the outputs."""
        gradients: ByParameter = {}
        flowing = d_outputs.flatten(0, 1)
        first = next(index for index, stage in enumerate(self.stages) if stage.has_parameters)
        for stage in self.stages[:first:-1]:
            flowing = stage.pull(flowing, gradients, to_inputs=True)
            assert flowing is not None
        self.stages[first].pull(flowing, gradients, to_inputs=False)
        return gradients

    def prepared(self, x: Tensor) -> Tensor:
        """Observations as the first stage takes them."""
        check_observations(x.shape[1:], self._network.observation_shape)
        if x.requires_grad or x.dtype is not self._dtype:
            x = x.detach().to(self._dtype)
        return x if self._normalize is None else self._normalize(x)

    def _run(self, x: Tensor, state: State | None, keep: Tensor | None, steps: int) -> Tensor:
        x = self.prepared(x)
        for stage in self.stages:
            if isinstance(stage, RecurrentStage):
                envs = len(x) // steps
                stage.state = state or self._network.initial_state(envs)
                stage.keep = x.new_ones(steps, envs) if keep is None else keep.to(x.dtype)
                x = stage.run(x)
                self.state = stage.last_state
            else:
                x = stage.run(x)
        return x
