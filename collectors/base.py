"""What the trainer asks of a collector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

from tensordict import TensorDictBase
from torch import Tensor

Tensors = dict[Any, Tensor]  # by nested key
Entries = dict[Any, Any]  # tensors or NumPy arrays


@runtime_checkable
class RawEnv(Protocol):
    """A batched env that also steps on raw tensors, as `sparsefly.envs` do.

    `raw_step` takes one tensor, or for nested action keys a flat dict of them.
    It may also have `array_reset` and `array_step`, which do the same on NumPy arrays.

    And it may have `array_rollout(now, steps, Shortcut.compiled)`, which takes all the steps in one
    call. That returns the entries before and after each step as [env, time, ...], and those that
    the next rollout starts from; or None, having changed nothing.
    """

    def raw_reset(self, which: Tensor | None = None) -> Tensors: ...
    def raw_step(self, action: Any) -> Tensors: ...
    def replica(self, num_envs: int, seed: int) -> Any: ...


class Shortcut(Protocol):
    """A quicker way to act than to call a policy. It holds until the weights next change."""

    on_arrays: bool
    compiled: Callable[..., Any] | None
    """From an entry's key, its size, the choices, envs and steps, to the policy in C, or None.

    Its `function(context, step, observations)` writes `actions[:, step]`, and its `written` holds
    all that `act` would have given.
    """

    def act(self, now: Entries, state: Entries) -> tuple[Entries, Entries]:
        """The actions with whatever `complete` needs, and the next recurrent state."""
        ...

    def complete(self, steps: Tensors) -> Tensors:
        """Stacked steps, with all that calling the policy would have written."""
        ...


def is_built_in(policy: Any) -> bool:
    """Such a policy has a `shortcut`, and no state but that of its `initial_state`."""
    return hasattr(type(policy), "shortcut")


def _own_shortcut(policy: Any, _now: TensorDictBase | None) -> Shortcut | None:
    return policy.shortcut() if is_built_in(policy) else None


find_shortcut: ContextVar[Callable[[Any, Any], Shortcut | None]] = ContextVar(
    "find_shortcut", default=_own_shortcut
)
"""It takes a policy and the env's entries. A trainer sets its backend's, for users' modules."""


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
