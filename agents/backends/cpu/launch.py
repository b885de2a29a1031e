"""Compiles kernels, and spreads them over threads."""

# pyright: reportArgumentType=false, reportOptionalMemberAccess=false, reportAttributeAccessIssue=false
import ctypes
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ..threads import kernel_threads

# Sums may be reordered and fused, but NaN and infinity must still come through.
# Test for them with `x < inf`: under these flags, the compiler may drop `isfinite`.
OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
    "_nrt": False,
}

# Multiply-adds that take a few times as long as handing work to another thread.
_WORK_PER_THREAD = 400_000

# Numba's cache notices edits only to a kernel's own file, so each name covers all the files here.
VERSION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

# What `prange` calls, on whichever threading library Numba finds. It starts at the first need.
_POOL, _pool = f"{__name__}.pool", ctypes.c_void_p()
binding.add_symbol(_POOL, ctypes.addressof(_pool))
_INDEX, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()


def compiled_for(tensor: Tensor) -> bool:
    """Whether the kernels serve this tensor. Other devices and types use plain torch."""
    return tensor.is_cpu and tensor.dtype is torch.float32


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that allocates nothing, and so needs no reference counts."""
    function.__qualname__ += f"_{VERSION:x}"
    options["no_cfunc_wrapper"] = True
    dispatcher = numba.njit(**OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles anew
        dispatcher.enable_caching()
    return dispatcher


inlined = partial(kernel, forceinline=True, no_cpython_wrapper=True)
"""For a helper that only kernels call."""


def typed_intrinsic(definition: Callable[..., Any]) -> Any:
    """Numba drops the first argument of an intrinsic, which a type checker can't know."""
    return intrinsic(definition)


@cache
def _start_pool() -> tuple[int, int]:
    """Its size, and the process that it belongs to: OpenMP does not survive a fork."""
    # Numba and torch share one OpenMP pool, and Numba resizes it when it starts.
    threads = torch.get_num_threads()
    available = numba.get_num_threads()
    torch.set_num_threads(threads)
    _pool.value = binding.address_of_symbol("numba_parallel_for")
    return available if _pool.value else 1, os.getpid()


def team(work: int) -> tuple[int, int]:
    """The parts to cut that many multiply-adds into, and the threads to run them on.

    Spare threads still join in, since OpenMP would otherwise end them and start them again.
    """
    if work < 2 * _WORK_PER_THREAD or (threads := kernel_threads()) == 1:
        return 1, 1
    available, owner = _start_pool()
    threads = min(threads, available) if owner == os.getpid() else 1
    return min(threads, work // _WORK_PER_THREAD), threads


class Threaded:
    """Wraps `function(part, parts, ...)`. Call it with its multiply-adds in place of those two.

    Each part must write its own outputs, so that a result never depends on which finishes first.
    """

    def __init__(self, function: Any) -> None:
        spread = FunctionType(_spread.__code__, {"_body": (body := kernel(function)), **_SPREADS})
        spread.__qualname__ = f"{function.__module__}.{function.__name__}_spread"
        self._body, self._spread = body, kernel(spread)

    def __call__(self, work: int, *args: Any) -> None:
        parts, threads = team(work)
        self._body(0, 1, *args) if parts == 1 else self._spread(parts, threads, args)


def _spread(parts: int, threads: int, args: Any) -> None:
    in_parallel(_body, parts, threads, args)  # noqa: F821  # pyright: ignore[reportUndefinedVariable]


@typed_intrinsic
def in_parallel(typing: Any, body: Any, parts: Any, threads: Any, args: Any) -> Any:
    """Call the kernel `body(part, parts, *args)` for each part. It must not raise.

    Unlike `prange`, this compiles in no time, and needs no second build for a single thread.
    """
    signature = typing.resolve_function_type(body, (types.intp, types.intp, *args), {})
    compiled = body.dispatcher.overloads[signature.args]

    def emit(context: Any, builder: Any, _: Any, given: Any) -> None:
        context.add_linking_libs([compiled.library])
        shared = cgutils.make_anonymous_struct(builder, [given[1], given[3]])
        shared = cgutils.alloca_once_value(builder, shared)
        # The pool runs a ufunc's loop. Over bytes that start at null, an address is a part.
        operands = [_INDEX.as_pointer()] * 3 + [shared.type]
        loop = ir.FunctionType(ir.VoidType(), operands)
        entry = ir.Function(builder.module, loop, builder.module.get_unique_name("parts"))
        entry.linkage, inner = "internal", ir.IRBuilder(entry.append_basic_block())
        first, count, _, data = map(inner.load, entry.args)
        with cgutils.for_range(inner, count) as each:
            values = [inner.add(first, each.index), inner.extract_value(data, 0)]
            values += cgutils.unpack_tuple(inner, inner.extract_value(data, 1))
            context.call_internal_no_propagate(inner, compiled.fndesc, signature, values)
        inner.ret_void()

        places = [cgutils.alloca_once_value(builder, n) for n in (_INDEX(0), given[1], _INDEX(1))]
        with builder.if_else(builder.icmp_signed(">", given[2], _INDEX(1))) as (many, one):
            with many:
                values = [builder.bitcast(each, _BYTES) for each in (entry, *places, shared)]
                values += [_INDEX(0), _INDEX(1), builder.trunc(given[2], ir.IntType(32))]
                kind = ir.FunctionType(ir.VoidType(), [each.type for each in values])
                slot = builder.module.globals.get(_POOL)
                slot = slot or ir.GlobalVariable(builder.module, kind.as_pointer(), _POOL)
                builder.call(builder.load(slot), values)
            with one:
                builder.call(entry, [*places, shared])

    return types.void(body, types.intp, types.intp, args), emit


_SPREADS = {"in_parallel": in_parallel, "__name__": __name__}


@inlined
def share(total: int, multiple: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `total` items that falls to `part`, cut at multiples of `multiple`."""
    size = -(-total // (multiple * parts)) * multiple
    return min(part * size, total), min((part + 1) * size, total)
