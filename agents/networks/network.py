"""The body of every built-in actor and critic: a normaliser, then a chain of layers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_observations
from ..seam import stage
from .inputs import Entry, channel_groups, join
from .normalizer import ImageNormalizer, Normalizer
from .recurrent import Recurrent, State


class Network(nn.Module):
    """Maps observations [time, env, ...] to outputs [time, env, feature].

    At most one layer is `Recurrent`. The others see time and env merged into one batch axis.
    """

    entries: tuple[Entry, ...]

    def __init__(
        self,
        observation_shape: Sequence[int],
        layers: Iterable[nn.Module],
        normalize: bool = True,
        entries: Sequence[Entry] | None = None,
    ) -> None:
        super().__init__()
        shape = self.observation_shape = tuple(observation_shape)
        self.entries = tuple(entries or [Entry("observation", shape)])
        groups = channel_groups(self.entries)
        normalizer = Normalizer(shape) if groups is None else ImageNormalizer(shape, groups)
        self.normalizer = normalizer if normalize else None
        self.layers = nn.ModuleList(layers)
        if sum(isinstance(layer, Recurrent) for layer in self.layers) > 1:
            raise ValueError("a network can have only one recurrent layer")

    def __setstate__(self, state: dict[str, Any]) -> None:
        one = (Entry("observation", state["observation_shape"]),)  # all that format 1 could read
        super().__setstate__({"entries": one} | state)

    def read(self, source: Any) -> Tensor:
        """What `forward` takes, from a TensorDict or a dict of the env's entries."""
        missing = [entry.key for entry in self.entries if source.get(entry.key, None) is None]
        if not missing:
            return join(self.entries, source)
        if len(missing) == len(self.entries) and "observation" in source:
            return source["observation"]  # as make_env also gives a Dict
        raise ValueError(f"the network reads {missing[0]!r}, which it was not given")

    @property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """Empty for a feed-forward network."""
        for layer in self.layers:
            if isinstance(layer, Recurrent):
                return layer.state_shapes
        return {}

    @property
    def like(self) -> Tensor:
        """A parameter, for its device and type."""
        own = (p for layer in self.layers for p in layer._parameters.values() if p is not None)
        first = next(own, None)  # much quicker than walking the whole tree
        return next(self.parameters()) if first is None else first

    def initial_state(self, envs: int) -> State:
        return {key: self.like.new_zeros(envs, *shape) for key, shape in self.state_shapes.items()}

    def forward(
        self,
        observation: Tensor,
        state: State | None = None,
        keep: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, State]:
        """The outputs and the last state. `keep` [time, env] is 0.0 where an episode starts.

        `options` go to the recurrent layer.
        """
        check_observations(observation.shape[2:], self.observation_shape)
        rows, axes = observation.flatten(0, 1).to(self.like.dtype), observation.shape[:2]
        outputs, following = self._through_layers(rows, axes, state, keep, options)
        return outputs.unflatten(0, axes), following

    @stage("outputs", always=False)
    def _through_layers(
        self, x: Tensor, axes: torch.Size, state: State | None, keep: Tensor | None, options: Any
    ) -> tuple[Tensor, State]:
        if self.normalizer is not None:
            x = self.normalizer(x)
        layers, following = list(self.layers), {}
        for place, layer in enumerate(self.layers):
            if isinstance(layer, Recurrent):
                x, layers = in_turn(layers[:place], x), layers[place + 1 :]
                keep = x.new_ones(axes) if keep is None else keep.to(x.dtype)
                state = state or self.initial_state(axes[1])
                x, following = layer(x.unflatten(0, axes), state, keep, **options)
                x = x.flatten(0, 1)
        return in_turn(layers, x), following


@stage("layers", always=False)
def in_turn(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = _call(layer, x)
    return x


@stage("layer", always=False)
def _call(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)


class AppendLogStd(nn.Module):
    """Puts a learnt log σ beside the means, so that a network's output is the whole Gaussian."""

    def __init__(self, size: int, initial: float = 0.0) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), float(initial)))

    def forward(self, mean: Tensor) -> Tensor:
        return torch.cat([mean, self.log_std.expand(*mean.shape[:-1], -1)], -1)
