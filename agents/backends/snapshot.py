"""Remembers what has been worked out about a module, for as long as nothing in it is replaced.

Guards are asked at every call, and walking a network takes longer than a small update's arithmetic.
"""

import threading
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from .guards import HOOKS, is_built_in

_Result = TypeVar("_Result")


class Snapshot:
    """Each module's class, attributes and hooks, and where its tensors lie. Not their values."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._parts = modules[1:]  # which leaves the model free to be collected
        owners = [*modules, *(m.family for m in modules if "family" in vars(m))]
        self._plain = [vars(each) for each in owners]
        names = "_modules", "distribution_kwargs", *HOOKS
        self._plain += [vars(m)[name] for m in modules for name in names if name in vars(m)]
        self._saved = list(map(dict, self._plain))
        self._holders = [held for m in modules for held in (m._parameters, m._buffers)]
        self._held = self._holdings()
        self._tensors = [each for each in self._held if each is not None]
        self._forms = self._present_forms()

    def holds(self, model: nn.Module) -> bool:
        if not all(map(is_, map(vars, (model, *self._parts)), self._plain)):
            return False
        try:
            is_same = self._plain == self._saved
        except (RuntimeError, ValueError):  # an array has replaced another value
            return False
        held = self._holdings()
        is_same = is_same and len(held) == len(self._held) and all(map(is_, held, self._held))
        return is_same and self._present_forms() == self._forms

    def _holdings(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._holders)))

    def _present_forms(self) -> list[Any]:
        places = [(t.data_ptr(), t.shape, t.stride(), t.requires_grad) for t in self._tensors]
        return [*map(type, self._parts), *places]


class _Memory(threading.local):
    """Each thread has its own, since what is remembered includes scratch space."""

    def __init__(self) -> None:
        self.known: WeakKeyDictionary[Any, tuple[Any, Snapshot, Any]] = WeakKeyDictionary()


_memory = _Memory()


def remembered(model: nn.Module, find: Callable[[Any], _Result]) -> _Result:
    """`find(model)`, which must not refer to the model itself. A user's own layer may depend on
    anything, so a model that has one is looked at afresh each time."""
    question, snapshot, result = _memory.known.get(model, (None, None, None))
    if snapshot is not None and question == (find, type(model)) and snapshot.holds(model):
        return result  # pyright: ignore[reportReturnType]
    _memory.known.pop(model, None)
    result = find(model)
    if all(map(is_built_in, model.modules())):
        _memory.known[model] = (find, type(model)), Snapshot(model), result
    return result
