"""Keeps an optimiser's per-weight state in step with a change of masks or shapes."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor
from torch.optim import Optimizer

Transform = Callable[[Tensor], Tensor]


@runtime_checkable
class HoldsPending(Protocol):
    """An optimiser wrapper that keeps per-weight tensors of its own, such as queued gradients."""

    def move_pending(self, old: Tensor, new: Tensor, transform: Transform) -> None: ...


def move_state(optimizer: Optimizer, old: Tensor, new: Tensor, transform: Transform) -> None:
    """Put `new` in the place of `old`, passing each state tensor of its shape through `transform`.

    `new` may be `old` itself. An optimiser that does not hold `old` is left alone.
    """
    places = [
        (group["params"], index)
        for group in optimizer.param_groups
        for index, parameter in enumerate(group["params"])
        if parameter is old
    ]
    if not places:
        return
    if isinstance(optimizer, HoldsPending):
        optimizer.move_pending(old, new, transform)
    for parameters, index in places:
        parameters[index] = new
    if old in optimizer.state:
        optimizer.state[new] = {
            name: transform(value)
            if isinstance(value, Tensor) and value.shape == old.shape
            else value
            for name, value in optimizer.state.pop(old).items()
        }
