"""Routines: kernels with C's calling convention, on pointers and structs.

Numba compiles a kernel again inside each kernel that calls it, and passes an array as seven
values. A routine is compiled once and called by name or by address, so a whole epoch compiles in
little more time than its parts. Its types are read from its annotations, and a struct is a
NamedTuple. Nothing checks a bound, and a routine must not raise.
"""

# pyright: reportArgumentType=false, reportOptionalMemberAccess=false, reportAttributeAccessIssue=false
import ctypes
import operator
from collections.abc import Callable
from functools import cache, cached_property
from typing import Annotated, Any, get_args, get_type_hints

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .launch import OPTIONS, VERSION, typed_intrinsic

Floats = Annotated[Any, np.float32]
Doubles = Annotated[Any, np.float64]
Ints = Annotated[Any, np.int64]
Bools = Annotated[Any, np.bool_]
_ELEMENTS = {
    np.float32: types.float32,
    np.float64: types.float64,
    np.int64: types.int64,
    np.bool_: types.uint8,
}


class Pointer(types.CPointer):
    """It can be indexed, and moved on by adding a number of elements."""


register_model(Pointer)(models.PointerModel)


@type_callable(operator.add)
def _type_moved(_context: Any) -> Any:
    return lambda a, b: a if isinstance(a, Pointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _moved(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


@typed_intrinsic
def data(_typing: Any, array: Any) -> Any:
    """A pointer to an array's first element."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return Pointer(array.dtype)(array), emit


@typed_intrinsic
def call(_typing: Any, address: Any, args: Any) -> Any:
    """Call the routine at that address, which returns nothing."""

    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> None:
        values = cgutils.unpack_tuple(builder, given[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.void(types.intp, args), emit


@cache
def _annotations(owner: Any) -> dict[str, Any]:
    return get_type_hints(owner, include_extras=True)


def _numba_type(hint: Any) -> Any:
    if hint in (int, float, type(None)):
        return {int: types.int64, float: types.float64}.get(hint, types.void)
    if (target := get_args(hint)[1]) in _ELEMENTS:
        return Pointer(_ELEMENTS[target])
    fields = list(map(_numba_type, _annotations(target).values()))
    return Pointer(types.BaseTuple.from_types(fields, target))


def _c_type(hint: Any) -> Any:
    plain = {int: ctypes.c_int64, float: ctypes.c_double, type(None): None}
    return plain.get(hint, ctypes.c_void_p)


class Routine:
    """It is compiled when first called, or asked for its address. A pointer is an address."""

    def __init__(self, function: Any) -> None:
        function.__qualname__ += f"_{VERSION:x}"
        *self._hints, self._returns = _annotations(function).values()
        self._function, self._signature = (
            function,
            _numba_type(self._returns)(*map(_numba_type, self._hints)),
        )

    @cached_property
    def address(self) -> int:
        options = {name: value for name, value in OPTIONS.items() if name != "nogil"}
        try:
            self._code = numba.cfunc(self._signature, cache=True, **options)(self._function)
        except RuntimeError:  # no folder can be written, so each process compiles anew
            self._code = numba.cfunc(self._signature, **options)(self._function)
        return self._code.address or 0

    @cached_property
    def function(self) -> Any:
        return ctypes.CFUNCTYPE(*map(_c_type, (self._returns, *self._hints)))(self.address)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def routine(function: Callable[..., Any]) -> Any:
    return Routine(function)


def linked(function: Callable[..., Any]) -> Any:
    """A routine that kernels call by name. It is compiled now, as a cached caller won't ask."""
    made, name = Routine(function), f"{function.__module__}.{function.__name__}"
    binding.add_symbol(name, made.address)
    made._numba_type_ = types.ExternalFunction(name, made._signature)
    return made


class Structs:
    """Structs of one kind, side by side in memory. It keeps alive whatever they point to."""

    def __init__(self, kind: type, *rows: dict[str, Any]) -> None:
        self._memory, self._targets = (_layout(kind) * len(rows))(), _targets(kind)
        self._kept: dict[tuple[int, str], Any] = {}
        self.address = ctypes.addressof(self._memory)
        for index, row in enumerate(rows):
            self.set(index, **row)

    def set(self, index: int = 0, /, **fields: Any) -> None:
        """A pointer takes an array, or `Structs`. A field that is never set is zero."""
        struct = self._memory[index]
        for name, value in fields.items():
            if (target := self._targets[name]) is not None:
                self._kept[index, name] = value
                value = value.address if type(value) is Structs else address(value, target)
            setattr(struct, name, value)


def address(array: np.ndarray, dtype: Any = np.float32) -> int:
    if array.dtype.type is not dtype or not array.flags.c_contiguous:
        raise TypeError(f"a routine needs a contiguous array of {dtype.__name__}")
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # a third of the time
    except (TypeError, ValueError):  # it is empty or read-only
        return array.ctypes.data


@cache
def _layout(kind: type) -> Any:
    fields = [(name, _c_type(hint)) for name, hint in _annotations(kind).items()]
    return type(kind.__name__, (ctypes.Structure,), {"_fields_": fields})


@cache
def _targets(kind: type) -> dict[str, Any]:
    return {name: (*get_args(hint), None, None)[1] for name, hint in _annotations(kind).items()}
