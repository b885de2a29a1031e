"""Brings numbers to the host. To read a GPU is to wait for it, so its numbers travel together."""

import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

_local = threading.local()


class Reading:
    """The values of a vector, which come with the next transfer from its device."""

    def __init__(self, vector: Tensor) -> None:
        self._vector = vector.detach()
        self._values: list[float] | None = vector.tolist() if vector.is_cpu else None
        if self._values is None:
            vars(_local).setdefault("waiting", WeakSet()).add(self)

    def get(self) -> list[float]:
        if self._values is None:
            waiting = vars(_local).setdefault("waiting", WeakSet())
            others = [r for r in waiting if r is not self and r._values is None]
            group = [self, *(r for r in others if r._vector.device == self._vector.device)]
            values = torch.cat([each._vector.double() for each in group]).tolist()
            for each in group:
                each._values, values = values[: len(each._vector)], values[len(each._vector) :]
        return self._values  # pyright: ignore[reportReturnType]


def as_floats(figures: Mapping[str, Any]) -> dict[str, float]:
    """With each tensor replaced by its value, in one transfer."""
    tensors = {name: value for name, value in figures.items() if isinstance(value, Tensor)}
    values = Reading(torch.stack([*tensors.values()])).get() if tensors else ()
    return {**figures, **dict(zip(tensors, values, strict=True))}
