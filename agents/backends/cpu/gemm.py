"""The matrix product under all dense kernels: a tile of sums stays in registers throughout."""

# pyright: reportArgumentType=false, reportOptionalMemberAccess=false, reportAttributeAccessIssue=false
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from .launch import typed_intrinsic
from .native import Floats, linked
from .simd import FLOATS, LANES, first_lanes, fused, load_lanes, repeated, store_lanes

TILE_ROWS = 6  # with one vector across, they fill the registers of AVX2 or NEON; with four, AVX-512
_IS_WIDE = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
_WIDEST, _MIDDLE = (4, 2) if _IS_WIDE else (1, 1)
_INDEX = ir.IntType(64)


def _panel(vectors: int, is_ragged: bool) -> Any:
    """All rows of that many vectors of columns. If ragged, the last vector may be a part of one."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        rows, columns, depth, start, start_down, a, down, across, b, b_down, out, out_down = (
            cgutils.unpack_tuple(builder, args[0])
        )
        spare = builder.sub(columns, _INDEX((vectors - 1) * LANES))
        masks = [None] * (vectors - 1) + [first_lanes(builder, spare) if is_ragged else None]
        sums = [[cgutils.alloca_once(builder, FLOATS) for _ in masks] for _ in range(TILE_ROWS)]

        def at(pointer: Any, row: Any, stride: Any, vector: int = 0) -> Any:
            moved = builder.gep(pointer, [builder.mul(row, stride)])
            return builder.gep(moved, [_INDEX(vector * LANES)])

        def row_of(pointer: Any, row: Any, stride: Any) -> list[Any]:
            places = (at(pointer, row, stride, vector) for vector in range(vectors))
            return [load_lanes(builder, *each) for each in zip(places, masks, strict=True)]

        with cgutils.for_range_slice(builder, _INDEX(0), rows, _INDEX(TILE_ROWS)) as (top, _):
            # Rows past the end repeat the last one, and store the same result again.
            tile = [builder.add(top, _INDEX(n)) for n in range(TILE_ROWS)]
            last = builder.sub(rows, _INDEX(1))
            tile = [builder.select(builder.icmp_signed("<", n, rows), n, last) for n in tile]
            for total in (total for totals in sums for total in totals):
                builder.store(FLOATS(None), total)
            with builder.if_then(builder.icmp_signed(">=", start_down, _INDEX(0))):
                for row, totals in zip(tile, sums, strict=True):
                    for value, total in zip(row_of(start, row, start_down), totals, strict=True):
                        builder.store(value, total)
            lefts = [at(a, row, down) for row in tile]
            with cgutils.for_range(builder, depth) as k:
                right = row_of(b, k.index, b_down)
                for left, totals in zip(lefts, sums, strict=True):
                    factor = repeated(builder, builder.load(at(left, k.index, across)), FLOATS)
                    for value, total in zip(right, totals, strict=True):
                        builder.store(fused(builder, factor, value, builder.load(total)), total)
            for row, totals in zip(tile, sums, strict=True):
                for vector, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    store_lanes(builder, builder.load(total), at(out, row, out_down, vector), mask)

    return typed_intrinsic(lambda _typing, operands: (types.void(operands), emit))


_whole, _middle, _narrow = _panel(_WIDEST, False), _panel(_MIDDLE, True), _panel(1, True)
FROM_ZERO = -1


@linked
def gemm(
    rows: int, columns: int, depth: int, start: Floats, start_down: int,
    a: Floats, down: int, across: int, b: Floats, b_down: int, out: Floats, out_down: int,
) -> None:  # fmt: skip
    """`out = start + a @ b`, with strides in floats. `start_down` may be 0, or `FROM_ZERO`."""
    done = 0
    while done < columns:
        left = columns - done
        panel = (
            rows, left, depth, start + done, start_down,
            a, down, across, b + done, b_down, out + done, out_down,
        )  # fmt: skip
        if left >= _WIDEST * LANES:
            _whole(panel)
            done += _WIDEST * LANES
        elif _IS_WIDE and left > LANES:
            _middle(panel)
            done += _MIDDLE * LANES
        else:
            _narrow(panel)
            done += LANES


@typed_intrinsic
def multiply(_typing: Any, start: Any, a: Any, b: Any, out: Any) -> Any:
    """`out = start + a @ b`. `start` has all rows, one row or none. Only `a` may be transposed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start, a, b, out = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, args, strict=True)
        )

        def stride(matrix: Any, axis: int = 0) -> Any:
            return builder.ashr(builder.extract_value(matrix.strides, axis), _INDEX(2))

        starts = builder.extract_value(start.shape, 0)
        has_all = builder.icmp_signed(">", starts, _INDEX(1))
        start_down = builder.select(has_all, stride(start), builder.add(starts, _INDEX(FROM_ZERO)))
        values = [*cgutils.unpack_tuple(builder, out.shape), builder.extract_value(a.shape, 1)]
        values += [start.data, start_down, a.data, stride(a), stride(a, 1)]
        values += [b.data, stride(b), out.data, stride(out)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        name = gemm._numba_type_.symbol
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return types.void(start, a, b, out), emit
