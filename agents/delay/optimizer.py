"""An optimiser wrapper that applies each gradient a fixed number of steps late."""

import copy
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..checks import Natural, NonNegative, checked
from .common import check_saved, parameters_of

FORMAT = 1

# For each parameter that had a gradient: [gradient], or [gradient, weight] when compensating.
Queued = dict[Tensor, list[Tensor]]


def compensated(gradient: Tensor, then: Tensor, now: Tensor, strength: float) -> Tensor:
    """g + λ g ⊙ g ⊙ (w_now − w_then): a Taylor step with λ g² for the Hessian (DC-ASGD)."""
    return gradient + strength * gradient * gradient.conj() * (now.detach() - then)


def _delegated(name: str) -> Any:
    """The wrapped optimiser's attribute, read at every use since loading replaces its state."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class DelayedOptimizer(Optimizer):
    """Step t applies the gradients handed in at step t − `delay` to the current weights.

    The first `delay` steps change nothing. Groups, state and hooks are those of the wrapped
    `optimizer`, so schedulers work, and a gradient meets the learning rate of the step that
    applies it. The queue holds `delay` gradients. A `compensation` λ above 0 corrects each one for
    how far the weights have moved since, and for that keeps the old weights beside it.
    """

    param_groups = _delegated("param_groups")
    state = _delegated("state")
    defaults = _delegated("defaults")
    zero_grad = _delegated("zero_grad")
    add_param_group = _delegated("add_param_group")
    register_step_pre_hook = _delegated("register_step_pre_hook")
    register_step_post_hook = _delegated("register_step_post_hook")
    register_state_dict_pre_hook = _delegated("register_state_dict_pre_hook")
    register_state_dict_post_hook = _delegated("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _delegated("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _delegated("register_load_state_dict_post_hook")

    @checked
    def __init__(
        self, optimizer: Optimizer, delay: Natural, *, compensation: NonNegative = 0.0
    ) -> None:
        _check_delayable(optimizer)
        # Not Optimizer.__init__, which would build groups, state and hooks of its own.
        self.optimizer = optimizer
        self._delay = int(delay)
        self._compensation = float(compensation)
        self._queue: deque[Queued] = deque()

    @property
    def delay(self) -> int:
        return self._delay

    @property
    def pending(self) -> int:
        """How many steps' gradients are waiting."""
        return len(self._queue)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Queue a copy of every `.grad` and apply those now due. `.grad` is left as it was."""
        if self._delay == 0:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        parameters = parameters_of(self)
        # Copies, since callers zero or reuse their gradient buffers.
        newest = {p: [p.grad.detach().clone()] for p in parameters if p.grad is not None}
        for parameter, entry in newest.items() if self._compensation else ():
            entry.append(parameter.detach().clone())
        if len(self._queue) == self._delay:
            self._apply_oldest(parameters)
        self._queue.append(newest)
        return loss

    def flush(self) -> None:
        """Apply all waiting gradients, oldest first, in one optimiser step each."""
        while self._queue:
            self._apply_oldest(parameters_of(self))

    def _apply_oldest(self, parameters: list[Tensor]) -> None:
        due = _in_order(self._queue[0], parameters)
        current_grads = [parameter.grad for parameter in parameters]
        try:
            for parameter, entry in zip(parameters, due, strict=True):
                if entry and self._compensation:
                    parameter.grad = compensated(entry[0], entry[1], parameter, self._compensation)
                else:
                    parameter.grad = entry[0] if entry else None
            self.optimizer.step()
        finally:
            for parameter, gradient in zip(parameters, current_grads, strict=True):
                parameter.grad = gradient
        self._queue.popleft()

    def move_pending(self, old: Tensor, new: Tensor, transform: Callable[[Tensor], Tensor]) -> None:
        """Follow a change of mask or shape. `apply_masks` and `remove_units` call this."""
        for queued in self._queue:
            if old in queued:
                queued[new] = [transform(tensor) for tensor in queued.pop(old)]

    def drop_pending(self, parameter: Tensor) -> None:
        """Forget the gradients of a parameter that has left. `replace_module` calls this."""
        for queued in self._queue:
            queued.pop(parameter, None)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimiser's state and the queue, as tensors and plain lists and dicts."""
        parameters = parameters_of(self)
        state = {
            "format": FORMAT,
            "delay": self._delay,
            "compensation": self._compensation,
            "optimizer": self.optimizer.state_dict(),
            "queue": [_in_order(queued, parameters) for queued in self._queue],
        }
        return _without_tuples(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        keys = {"delay", "compensation", "optimizer", "queue"}
        check_saved(state_dict, "DelayedOptimizer", keys, FORMAT)
        for name, value in (("delay", self._delay), ("compensation", self._compensation)):
            if state_dict[name] != value:
                raise ValueError(f"the state has {name} {state_dict[name]}, but here it is {value}")
        if len(state_dict["queue"]) > self._delay:
            raise ValueError(f"the saved queue is longer than its delay of {self._delay}")
        queue = deque(self._restored(saved) for saved in state_dict["queue"])
        # A copy, because torch would go on updating the caller's moments in place.
        wrapped = copy.deepcopy(state_dict["optimizer"])
        for saved, group in zip(wrapped["param_groups"], self.param_groups, strict=False):
            saved.update({k: tuple(v) for k, v in saved.items() if isinstance(group.get(k), tuple)})
        self.optimizer.load_state_dict(wrapped)
        self._queue = queue

    def _restored(self, saved: list[list[Tensor]]) -> Queued:
        parameters = parameters_of(self)
        if len(saved) != len(parameters):
            raise ValueError(f"the saved queue has {len(saved)} parameters, not {len(parameters)}")
        for index, (parameter, entry) in enumerate(zip(parameters, saved, strict=True)):
            shapes = [tuple(tensor.shape) for tensor in entry]
            if entry and shapes != [tuple(parameter.shape)] * (2 if self._compensation else 1):
                raise ValueError(
                    f"parameter {index} has shape {tuple(parameter.shape)}, but the saved queue "
                    f"holds {shapes} for it"
                )
        entries = zip(parameters, saved, strict=True)
        return {p: [tensor.to(p, copy=True) for tensor in entry] for p, entry in entries if entry}

    def __getstate__(self) -> dict[str, Any]:
        # Like torch's, this leaves out the `step` that a scheduler patches in.
        names = ("optimizer", "_delay", "_compensation", "_queue")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        settings = f"delay={self._delay}, compensation={self._compensation}"
        return f"DelayedOptimizer({self.optimizer!r}, {settings})"


def _check_delayable(optimizer: Optimizer) -> None:
    kind = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"DelayedOptimizer wraps a torch optimiser, not a {kind}")
    if isinstance(optimizer, DelayedOptimizer):
        raise ValueError("this optimiser is delayed already: wrap once, with the sum of the delays")
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError:
        raise ValueError(
            f"{kind} can't be delayed: its step needs a closure, to evaluate the loss again under "
            "new weights, and only stored gradients can wait in a queue"
        ) from None


def _in_order(queued: Queued, parameters: list[Tensor]) -> list[list[Tensor]]:
    """One list for each parameter, empty where it had no gradient."""
    ordered = [queued.get(parameter, []) for parameter in parameters]
    if sum(map(bool, ordered)) < len(queued):
        raise RuntimeError(
            "a gradient is queued for a parameter that the optimiser no longer holds. Give "
            "remove_units the DelayedOptimizer itself, not the optimiser inside it"
        )
    return ordered


def _without_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_tuples(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_tuples(item) for item in value]
    return value
