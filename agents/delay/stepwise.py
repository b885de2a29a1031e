"""Steps several optimisers at every transition of a batch of episodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from ..checks import checked
from .common import check_saved, copy_data, parameters_of

FORMAT = 1

Record = dict[str, Tensor]
Loss = Callable[[Record, Record], Tensor]
Limit = Annotated[float, Field(gt=0)] | None  # infinity clips nothing


class StepStats(NamedTuple):
    """Scalars, left on their device: one for each loss, and each optimiser's unclipped norm."""

    losses: list[Tensor]
    grad_norms: list[Tensor]


class StepLearner:
    """Learns from each pair of consecutive steps, with no graph kept between them.

    A step is a record: a mapping of names to tensors of data, one row for each episode.
    `loss(previous, current)` runs the models on both records, so under the current weights, and
    returns one value a row. Give one loss for all `optimizers`, or a list with one for each.
    `max_grad_norm` likewise is one limit or a list, and clips each optimiser's gradient apart.
    Nothing here waits for the device.
    """

    @checked
    def __init__(
        self,
        loss: Loss | Sequence[Loss],
        optimizers: Sequence[Optimizer],
        *,
        max_grad_norm: Limit | Sequence[Limit] = None,
    ) -> None:
        self._optimizers = list(optimizers)
        if not self._optimizers or not all(isinstance(o, Optimizer) for o in self._optimizers):
            raise ValueError("optimizers must be a list of one or more torch optimisers")
        count = len(self._optimizers)
        if isinstance(loss, Sequence):
            losses = _one_each(loss, count, "loss")
            self._objectives = [(f, [o]) for f, o in zip(losses, self._optimizers, strict=True)]
        else:
            self._objectives = [(loss, self._optimizers)]
        if not all(callable(function) for function, _ in self._objectives):
            raise TypeError("loss must be a function of the previous and the current record")
        self._limits = _one_each(max_grad_norm, count, "max_grad_norm")
        self._previous: Record | None = None
        self._ended: Tensor | None = None  # None: every row goes on, so no masking is needed

    def start(self, first: Mapping[str, Tensor]) -> None:
        """Begin every row's episode at `first`, forgetting what was carried."""
        self._previous, self._ended = _copy_record(first, "first"), None

    def step(
        self,
        current: Mapping[str, Tensor],
        *,
        done: Tensor | None = None,
        restart: Mapping[str, Tensor] | None = None,
    ) -> StepStats:
        """Learn from the move to `current`, step every optimiser, and carry `current` forward.

        `done` marks the rows whose episode ends at `current`, or ended before it. They are left
        out of the next step's loss, so no pair spans two episodes. If the env resets them at once,
        pass the new first step as `restart`: those rows then go on from it, and only the entries
        that it names are carried.
        """
        if self._previous is None:
            raise RuntimeError("there is no previous step yet: call start() with the first one")
        rows = _rows(self._previous)
        current = _copy_record(current, "current", rows)
        ended = None if done is None else _copy_flags(done, rows)
        if restart is None:
            carried = dict(current)
        elif ended is None:
            raise ValueError("restart needs done, which says which rows restart")
        else:
            carried = _restarted(current, _copy_record(restart, "restart", rows), ended)
            ended = None

        losses, gradients = [], []
        for loss, optimizers in self._objectives:
            with torch.enable_grad():
                value = _mean_loss(loss, self._previous, current, self._ended)
            gradients += _gradients(value, optimizers, self._ended)
            losses.append(value.detach())
        updates = zip(self._optimizers, gradients, self._limits, strict=True)
        norms = [_clip_and_step(*update) for update in updates]
        self._previous, self._ended = carried, ended
        return StepStats(losses, norms)

    def state_dict(self) -> dict[str, Any]:
        """The carried step. Models and optimisers are saved by their own `state_dict`."""
        previous = None if self._previous is None else dict(self._previous)
        return {"format": FORMAT, "previous": previous, "ended": self._ended}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the carried step, on the device of the first optimiser's parameters."""
        check_saved(state_dict, "StepLearner", {"previous", "ended"}, FORMAT)
        device = parameters_of(self._optimizers[0])[0].device
        previous = ended = None
        if state_dict["previous"] is not None:
            saved = _copy_record(state_dict["previous"], "previous")
            previous = {name: tensor.to(device) for name, tensor in saved.items()}
            if state_dict["ended"] is not None:
                ended = _copy_flags(state_dict["ended"], _rows(previous)).to(device)
        self._previous, self._ended = previous, ended


def _mean_loss(loss: Loss, previous: Record, current: Record, ended: Tensor | None) -> Tensor:
    """The mean of `loss` over the rows whose episode had not ended at `previous`."""
    rows = _rows(previous)
    if ended is not None:
        # Ended rows may hold anything, and a NaN gets through a weight of 0 in the backward pass.
        # Dropping them would wait for the device, so they are filled from a running row.
        running_row = ended.to(torch.uint8).argmin()
        index = torch.where(ended, running_row, torch.arange(rows, device=ended.device))
        previous = {name: tensor[index] for name, tensor in previous.items()}
        current = {name: tensor[index] for name, tensor in current.items()}
    values = loss(previous, current)
    if not isinstance(values, Tensor) or values.shape not in ((rows,), (rows, 1)):
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"loss must return one value a row, shape ({rows},), not {found}")
    if ended is None:
        return values.mean()
    return values.reshape(rows).masked_fill(ended, 0.0).sum() / (~ended).sum().clamp(min=1)


def _gradients(
    loss: Tensor, optimizers: list[Optimizer], ended: Tensor | None
) -> list[dict[Tensor, Tensor]]:
    """One backward pass. Each optimiser gets a copy, as they may share parameters."""
    owned = [[p for p in parameters_of(optimizer) if p.requires_grad] for optimizer in optimizers]
    trainable = [parameter for parameters in owned for parameter in parameters]
    for parameter in trainable:
        parameter.grad = None
    if trainable:
        loss.backward(inputs=trainable)
    gradients = [{p: p.grad.clone() for p in each if p.grad is not None} for each in owned]
    if ended is not None:
        none_running = ended.all()  # then there was no sound row to fill the others from
        for gradient in (g for each in gradients for g in each.values()):
            values = gradient._values() if gradient.is_sparse else gradient
            values.masked_fill_(none_running, 0.0)
    return gradients


def _clip_and_step(
    optimizer: Optimizer, gradients: dict[Tensor, Tensor], limit: float | None
) -> Tensor:
    for parameter in parameters_of(optimizer):
        parameter.grad = gradients.get(parameter)
    norm = get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients.values()])
    if limit is not None:
        clip_grads_with_norm_(list(gradients), limit, norm)
    optimizer.step()
    return norm


def _restarted(current: Record, restart: Record, done: Tensor) -> Record:
    carried = {}
    for name, first in restart.items():
        if name not in current or first.shape != current[name].shape:
            raise ValueError(
                f"restart[{name!r}] has shape {tuple(first.shape)}, and current has no such entry "
                "of that shape"
            )
        carried[name] = torch.where(done.view(-1, *[1] * (first.ndim - 1)), first, current[name])
    return carried


def _rows(record: Record) -> int:
    return len(next(iter(record.values())))


def _copy_record(record: Mapping[str, Tensor], role: str, rows: int | None = None) -> Record:
    if not isinstance(record, Mapping) or not list(record.keys()):
        raise ValueError(f"{role} must map one or more names to tensors")
    copied = {}
    for name, tensor in record.items():
        label = f"{role}[{name!r}]"
        if not isinstance(tensor, Tensor) or tensor.ndim == 0 or len(tensor) == 0:
            raise ValueError(f"{label} must be a tensor with one row for each episode")
        rows = rows or len(tensor)
        if len(tensor) != rows:
            raise ValueError(f"{label} has {len(tensor)} rows, but the batch has {rows}")
        copied[name] = copy_data(tensor, label)
    return copied


def _copy_flags(done: Tensor, rows: int) -> Tensor:
    if not isinstance(done, Tensor) or done.dtype != torch.bool or done.numel() != rows:
        raise ValueError(f"done must be a boolean tensor with one flag for each of {rows} rows")
    return done.reshape(rows).clone()


def _one_each(value: Any, count: int, name: str) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} optimisers")
    return values
