"""What the trainer asks of a collector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from tensordict import TensorDictBase
from torch import Tensor

Tensors = dict[str, Tensor]


@runtime_checkable
class RawEnv(Protocol):
    """A batched env that also steps on raw tensors, as `sparsefly.envs` do.

    It may also have `array_reset` and `array_step`, which do the same on NumPy arrays.
    """

    def raw_reset(self, which: Tensor | None = None) -> Tensors: ...
    def raw_step(self, action: Tensor) -> Tensors: ...
    def replica(self, num_envs: int, seed: int) -> Any: ...


@runtime_checkable
class RawPolicy(Protocol):
    """A policy that holds no state but that of `initial_state`, as the actors of `make_actor`.

    `shortcut` gives None, or a pair: a function from observations and state to actions, outputs
    and the next state, and whether that works on NumPy arrays in place of tensors.
    """

    def initial_state(self, envs: int) -> Tensors: ...
    def shortcut(self) -> tuple[Callable[..., Any], bool] | None: ...
    def policy_entries(self, outputs: Tensor, actions: Tensor) -> Tensors: ...


class Rollouts(ABC):
    """An endless source of batches, each collected with the policy as it is at that moment."""

    slow_because: str | None = None
    """Why TorchRL's collector stands in for the fast one."""

    @abstractmethod
    def collect(self) -> TensorDictBase:
        """The next batch, in TorchRL's format. Its last axis is time."""

    @abstractmethod
    def keep_units(self, kept: Mapping[str, Tensor]) -> None:
        """Cut the live recurrent state down to the units that stay, given by state key."""

    def state_dict(self) -> dict[str, Any]:
        """Where the episodes stand. Empty if that can't be saved: they then restart on loading."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        """Stop any workers. An env that the caller made stays open."""

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.collect()


def saves_state(env: Any) -> bool:
    """Whether `env.state_dict()` holds the episodes. Most envs' holds nothing."""
    return isinstance(env, RawEnv) and bool(env.state_dict())  # pyright: ignore[reportAttributeAccessIssue]
