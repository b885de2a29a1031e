"""Keeps optimisers in step with a change of masks, shapes or parameters."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .delay import DelayedOptimizer


def places_of(parameter: Tensor, optimizers: Iterable[Optimizer]) -> list[tuple[Any, int]]:
    """Each parameter group that holds `parameter`, with its index there."""
    return [
        (group, index)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for index, held in enumerate(group["params"])
        if held is parameter
    ]


def move_state(
    optimizers: Iterable[Optimizer], old: Tensor, new: Tensor, transform: Callable[[Tensor], Tensor]
) -> None:
    """Put `new` in the place of `old`, passing each state tensor of its shape through `transform`.

    `new` may be `old` itself. An optimiser that does not hold `old` is left alone.
    """
    for optimizer in optimizers:
        for group, index in places_of(old, [optimizer]):
            group["params"][index] = new
        if isinstance(optimizer, DelayedOptimizer):
            optimizer.move_pending(old, new, transform)
        if old in optimizer.state:
            state = optimizer.state[new] = dict(optimizer.state.pop(old))
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == old.shape:
                    state[name] = transform(value)


def drop(optimizers: Iterable[Optimizer], parameter: Tensor) -> None:
    """Take `parameter` out of the optimisers, with its moments and queued gradients."""
    for optimizer in optimizers:
        for group, index in reversed(places_of(parameter, [optimizer])):
            del group["params"][index]
            if "param_names" in group:
                del group["param_names"][index]
        if isinstance(optimizer, DelayedOptimizer):
            optimizer.drop_pending(parameter)
        optimizer.state.pop(parameter, None)
