"""All the Python objects that a call can reach, before it runs.

A replay runs no Python, so it must notice a setting that has changed, and must itself do what the
call did to attributes and containers. The snapshot follows both from the call's arguments, through
closures and the globals that a user's functions name. Its key holds all but the tensors' values.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from operator import attrgetter
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ReferenceType

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torchrl.data import TensorSpec

from ..check import Declined
from .tape import is_ordinary

Slots = Mapping[Any, Any]
ABSENT: Any = object()

_VALUES = {type(None), bool, int, float, complex, str, bytes, range, slice}
_VALUES |= {torch.Size, torch.dtype, torch.device, np.float32, np.float64, np.int64, np.bool_}
_MOST_SLOTS, _LARGEST_ARRAY = 100_000, 2**16
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TRUSTED = ("sparsefly", "torch", "tensordict", "torchrl")


class Snapshot:
    def __init__(self, arguments: tuple[Any, ...], device: torch.device) -> None:
        self.objects: list[Any] = [arguments]
        self.places = {id(arguments): 0}
        self.storages: list[UntypedStorage] = []
        """Those of the tensors on `device`, once each."""
        self.outline = Outline([type(each).__name__ for each in arguments])
        self._device, self._numbers, self._found = device, {}, []
        self._tensors: list[dict[int, Tensor]] = []
        key, size = self.outline.key, 0
        for place, each in enumerate(self.objects):  # it grows
            token, slots = found = self._read(each)
            if (size := size + len(slots)) > _MOST_SLOTS:
                raise Declined(f"{self.outline.path(place)} leads to too many objects to watch")
            if isinstance(each, nn.Module | Optimizer | nn.Parameter) and _has_hook(each):
                raise Declined(f"{self.outline.path(place)} has a hook")
            row = [
                (
                    name if type(name) in _VALUES else self._reference(name, place, "key"),
                    value if type(value) in _VALUES else self._reference(value, place, name),
                )
                for name, value in slots.items()
            ]
            key.append((token, row))
            self._found.append(found)

    def tensors_in(self, storages: Iterable[int]) -> list[Tensor]:
        return [tensor for number in storages for tensor in self._tensors[number].values()]

    def changes(self) -> list[tuple[int, Slots]]:
        """What has been set since, by the object's place. A deleted slot holds `ABSENT`."""
        changes = []
        for place, (each, (token, then)) in enumerate(zip(self.objects, self._found, strict=True)):
            new_token, now = self._read(each)
            changed = {k: v for k, v in now.items() if not _is_same(v, then.get(k, ABSENT))}
            changed |= {name: ABSENT for name in then if name not in now}
            if new_token != token or (changed and not _is_writable(each)):
                path = self.outline.path(place, *list(changed)[:1])
                raise Declined(f"it changes {path}, which a replay could not")
            if changed:
                changes.append((place, now if isinstance(each, list | deque) else changed))
        return changes

    def _reference(self, value: Any, parent: int, name: Any) -> tuple[int]:
        if (place := self.places.get(id(value))) is None:
            place = self.places[id(value)] = len(self.objects)
            self.objects.append(value)
            self.outline.origins.append((parent, name if type(name) in _VALUES else "…"))
        return (place,)

    def _read(self, value: Any) -> tuple[Hashable, Slots]:
        """What tells the object from another, but for its slots, and those."""
        if isinstance(value, Tensor) and value.device == self._device and is_ordinary(value):
            storage = value.untyped_storage()
            if (number := self._numbers.get(storage._cdata)) is None:
                number = self._numbers[storage._cdata] = len(self.storages)
                self.storages.append(storage)
                self._tensors.append({})
            self._tensors[number][id(value)] = value
            memory = number, storage.nbytes(), value.storage_offset(), value.stride()
            is_trained = value.requires_grad and value.is_leaf
            token = value.dtype, value.shape, is_trained, *memory
            return token, {"grad": value.grad} if is_trained else {}
        if (found := _reader(type(value))(value)) is None:
            self.outline.held.append(value)
            return (id(value), _contents(value)), {}
        return found


class Outline:
    """What is kept of a snapshot. It holds none of the device's tensors."""

    def __init__(self, names: list[str]) -> None:
        self.key: list[tuple[Hashable, list[tuple[Any, Any]]]] = []
        self.origins: list[tuple[int, Any]] = [(0, "")]  # each object's parent, and its name there
        self.held: list[Any] = []  # those that the key knows by their ids
        self._names = names

    def path(self, place: int, *names: Any) -> str:
        while place:
            place, name = self.origins[place]
            names = name, *names
        first, *rest = names or (0,)
        shown = [name for name in rest if name not in ("_modules", "_parameters", "_buffers")]
        return ".".join(map(str, [self._names[first], *shown]))

    def difference(self, other: "Outline") -> str:
        """The path of the first thing that differs."""
        for place, ((token, row), (their_token, theirs)) in enumerate(
            zip(self.key, other.key, strict=False)
        ):
            if token != their_token or len(row) != len(theirs):
                return self.path(place)
            for (name, value), pair in zip(row, theirs, strict=True):
                if (name, value) != pair:
                    return self.path(place, name)
        return "torch's state"


def write(holder: Any, slots: Slots) -> None:
    """Repeat one of a snapshot's `changes`."""
    if isinstance(holder, list | deque):
        holder.clear()
        holder.extend(slots.values())
    elif isinstance(holder, Tensor):
        holder.grad = slots["grad"]
    else:
        table = holder if isinstance(holder, dict | TensorDict) else vars(holder)
        for name, value in slots.items():
            if value is ABSENT:
                del table[name]
            else:
                table[name] = value


def builder(value: Any, known: Callable[[Any], Any], made: dict[int, Any]) -> Callable[[Any], Any]:
    """A function from a context to a copy of `value`, which holds on to none of its tensors.

    `known(part)` gives such a function for a tensor or an object that is not to be copied.
    """
    if type(value) in _VALUES or value is ABSENT:
        return lambda _: value
    if (found := known(value) or made.get(id(value))) is not None:
        return found
    kind: Any = type(value)
    make: Any = kind._make if hasattr(kind, "_make") else kind  # a named tuple's
    read, name = _reader(kind)(value), id(value)
    if read is None or not (_is_writable(value) or isinstance(value, tuple)):
        return lambda _: value
    shape = attrgetter("batch_size", "device", "names")(value) if kind is TensorDict else ()
    is_plain = kind in (dict, list, tuple, TensorDict) or hasattr(kind, "_make")
    if not is_plain and isinstance(value, dict | list | tuple | deque | nn.Module | Optimizer):
        raise Declined(f"it makes a {kind.__name__}, which a replay could not")
    parts: list[Any] = []
    is_sequence = isinstance(value, tuple | list)

    def build(context: Any) -> Any:
        if name not in context.copies:
            slots = {key(context): part(context) for key, part in parts}
            if shape:
                copy = TensorDict(slots, shape[0], device=shape[1], names=shape[2])
            elif is_sequence:
                copy = make(slots.values())
            else:
                write(copy := {} if kind is dict else object.__new__(kind), slots)
            context.copies[name] = copy
        return context.copies[name]

    made[name] = build
    parts += [(builder(k, known, made), builder(v, known, made)) for k, v in read[1].items()]
    return build


@cache
def _reader(kind: type) -> Callable[[Any], tuple[Hashable, Slots] | None]:
    """For objects of a class. It gives None for one that is known by its identity alone."""
    if kind is TensorDict:
        return lambda steps: ((steps.batch_size, steps.device), dict(steps.items()))
    if issubclass(kind, dict):
        return _read_dict
    if issubclass(kind, list | tuple | deque):
        return lambda items: (kind, dict(enumerate(items)))
    if kind is FunctionType:
        return _read_function
    if issubclass(kind, type):
        return _read_class
    for wrapper, names in (
        (MethodType, ("__func__", "__self__")),
        (partial, ("func", "args", "keywords")),
        (property, ("fget",)),
        (staticmethod | classmethod, ("__func__",)),
    ):
        if issubclass(kind, wrapper):
            return partial(_read_attributes, names)
    if issubclass(kind, ReferenceType):
        return lambda reference: (kind, {"target": reference()})
    is_builtin = _package(kind) in sys.stdlib_module_names and _package(kind) != "argparse"
    is_closed = issubclass(kind, Tensor | TensorSpec | Enum) or hasattr(kind, "is_unwatched")
    if is_closed or (is_builtin and kind is not SimpleNamespace):
        return lambda _: None
    return _read_object


def _read_dict(table: dict[Any, Any]) -> tuple[Hashable, Slots]:
    if isinstance(next(iter(table), None), Tensor):  # pruning reorders an optimiser's state
        return type(table), {key: table[key] for key in sorted(table, key=id)}
    return type(table), dict(table)


def _read_attributes(names: tuple[str, ...], value: Any) -> tuple[Hashable, Slots]:
    return type(value), {name: getattr(value, name) for name in names}


def _read_object(value: Any) -> tuple[Hashable, Slots] | None:
    kind = type(value)
    if not hasattr(value, "__dict__"):
        names = [name for name in getattr(kind, "__slots__", ()) if hasattr(value, name)]
        return _read_attributes(tuple(names), value) if names else None
    if isinstance(value, nn.Module | Optimizer):  # most of their tables are of hooks, and empty
        slots = {k: v for k, v in vars(value).items() if not k.endswith("hooks") or v}
    else:
        slots = dict(vars(value))
    return kind, slots if _is_library(kind.__module__) else slots | {"__class__": kind}


def _read_class(kind: type) -> tuple[Hashable, Slots]:
    if _is_library(kind.__module__):
        return kind, {}
    own = {k: v for k, v in vars(kind).items() if not k.startswith("__") or callable(v)}
    return kind, own | {"__bases__": kind.__bases__}


def _read_function(function: FunctionType) -> tuple[Hashable, Slots]:
    code, slots = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            slots[name] = cell.cell_contents
    if not _is_library(function.__globals__.get("__name__")):
        slots |= {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        slots |= {k: v for k, v in vars(function).items() if k != "__wrapped__"}
        names, spaces = _names_in(code), [("", function.__globals__)]
        for prefix, space in spaces:  # it grows by the user's modules
            for name in filter(space.__contains__, names):
                value = slots[prefix + name] = space[name]
                is_own = isinstance(value, ModuleType) and not _is_library(value.__name__)
                if is_own and all(vars(value) is not seen for _, seen in spaces):
                    spaces.append((f"{prefix}{name}.", vars(value)))
    return code, slots


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def _contents(value: Any) -> Hashable:
    """Of an object that has no slots, but may change."""
    if isinstance(value, Tensor):  # on the host, where `tolist` runs no operator
        return None if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= _LARGEST_ARRAY else None
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, random.Random):
        return value.getstate()
    return frozenset(value) if isinstance(value, set) else None


def _has_hook(value: Any) -> bool:
    """A hook is there for what it does besides computing, which a replay would leave out."""
    if isinstance(value, Tensor):
        tables = [value._backward_hooks, value._post_accumulate_grad_hooks]
    elif isinstance(value, Optimizer):
        tables = [vars(value).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    else:
        tables = map(vars(value).get, _MODULE_HOOKS)
    hooks = (hook for table in tables if table for hook in table.values())
    return any(_package(hook) not in _TRUSTED for hook in hooks)


def _is_writable(value: Any) -> bool:
    is_object = _reader(type(value)) is _read_object and hasattr(value, "__dict__")
    return is_object or isinstance(value, dict | list | deque | TensorDict | Tensor)


def _is_same(now: Any, then: Any) -> bool:
    return now is then or (type(now) in _VALUES and type(now) is type(then) and now == then)


def _package(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


@cache
def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in _TRUSTED or package in sys.stdlib_module_names or "-packages" in file
