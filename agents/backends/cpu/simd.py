"""A vector of 16 floats for Numba, so that a kernel can keep its sums in registers.

LLVM splits the vector to suit the processor: one AVX-512 register, two AVX2 or four NEON ones.
An `offset` counts floats from a pointer or the start of an array's data, and is not bounds-checked.
"""

# pyright: reportArgumentType=false, reportOptionalMemberAccess=false
import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .launch import typed_intrinsic

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


_vector = _VectorType()


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, data = signature.args[0], args[0]
    if isinstance(kind, types.Array):
        data = context.make_array(kind)(context, builder, data).data
    return builder.gep(data, [args[1]])


def _vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments, with any plain number in every lane."""
    return [
        value
        if kind == _vector
        else repeated(builder, context.cast(builder, value, kind, types.float32), FLOATS)
        for kind, value in zip(signature.args, args, strict=True)
    ]


def _define(function: Any, instruction: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _vectors(context, builder, signature, args)
        return getattr(builder, instruction)(*operands, flags=("contract",))

    type_callable(function)(lambda _: lambda a, b: _vector if _vector in (a, b) else None)
    for kinds in (_vector, _vector), (_vector, types.Number), (types.Number, _vector):
        lower_builtin(function, *kinds)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)


def repeated(builder: Any, value: Any, vector_type: Any) -> Any:
    first = builder.insert_element(vector_type(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT, 8)(list(lanes)))


def _call(builder: Any, name: str, result: Any, args: list[Any], **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, [a, b, c])


def first_lanes(builder: Any, count: Any) -> Any:
    limit = repeated(builder, builder.trunc(count, _INT), _INTS)
    return builder.icmp_signed("<", _INTS(list(range(LANES))), limit)


def load_lanes(builder: Any, address: Any, mask: Any) -> Any:
    """With no mask, all of them."""
    address = builder.bitcast(address, FLOATS.as_pointer())
    if mask is None:
        return builder.load(address, align=4)
    operands = [address, _INT(4), mask, FLOATS(None)]
    return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, operands)


def store_lanes(builder: Any, vector: Any, address: Any, mask: Any) -> None:
    address = builder.bitcast(address, FLOATS.as_pointer())
    if mask is None:
        builder.store(vector, address, align=4)
    else:
        operands = [vector, address, _INT(4), mask]
        _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), operands)


@typed_intrinsic
def load(_typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Read the first `count` lanes, and zeros after. With a constant count, there is no mask."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return load_lanes(builder, address, first_lanes(builder, args[2]))

    return _vector(array, types.intp, types.intp), emit


@typed_intrinsic
def store(_typing: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write only the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        store_lanes(builder, args[3], address, first_lanes(builder, args[2]))

    return types.void(array, types.intp, types.intp, _vector), emit


@typed_intrinsic
def splat(_typing: Any, value: Any) -> Any:
    """One number in every lane."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return repeated(builder, args[0], FLOATS)

    return _vector(types.float32), emit


@typed_intrinsic
def load_splat(_typing: Any, array: Any, offset: Any) -> Any:
    """One element of an array in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return repeated(builder, builder.load(_address(context, builder, signature, args)), FLOATS)

    return _vector(array, types.intp), emit


@typed_intrinsic
def multiply_add(_typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return fused(builder, *args)

    return _vector(_vector, _vector, _vector), emit


@typed_intrinsic
def where_below(_typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b. Any of them may be a plain number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, *choices = _vectors(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered("<", a, b), *choices)

    return _vector(a, b, then, otherwise), emit


@typed_intrinsic
def sum_lanes(_typing: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        name, operands = f"llvm.vector.reduce.fadd.v{LANES}f32", [ir.FloatType()(-0.0), args[0]]
        return _call(builder, name, ir.FloatType(), operands, fastmath=("reassoc",))

    return types.float32(_vector), emit


@typed_intrinsic
def nonzero_lanes(_typing: Any, vector: Any) -> Any:
    """A bit for each lane, which is set for NaN too."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = builder.bitcast(
            builder.fcmp_unordered("!=", args[0], FLOATS(None)), ir.IntType(LANES)
        )
        return builder.zext(bits, context.get_value_type(types.int64))

    return types.int64(_vector), emit


@typed_intrinsic
def lowest_bit(_typing: Any, bits: Any) -> Any:
    """The place of the lowest one that is set. There must be one."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@typed_intrinsic
def transpose_8x8(
    _typing: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, target_stride: Any
) -> Any:
    """Copy the block of `source` at offset `start` to `target` at offset `to`, transposed."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        def floats(first_arg: int, row: int, column: int, count: int) -> Any:
            data, offset, step = args[first_arg : first_arg + 3]
            within = builder.add(builder.mul(step, step.type(row)), step.type(column))
            address = builder.gep(data, [builder.add(offset, within)])
            return builder.bitcast(address, ir.VectorType(ir.FloatType(), count).as_pointer())

        shuffle = partial(_shuffle, builder)
        # Rows i and i + 4 share a register, so that no later shuffle crosses its halves.
        for column in (0, 4):
            halves = [builder.load(floats(0, row, column, 4), align=4) for row in range(8)]
            rows = [shuffle(halves[row], halves[row + 4], range(8)) for row in range(4)]
            for i, pairs in ((0, (0, 8, 1, 9, 4, 12, 5, 13)), (2, (2, 10, 3, 11, 6, 14, 7, 15))):
                upper, lower = shuffle(rows[0], rows[1], pairs), shuffle(rows[2], rows[3], pairs)
                for j, fours in enumerate(
                    ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15))
                ):
                    place = floats(3, column + i + j, 0, 8)
                    builder.store(shuffle(upper, lower, fours), place, align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@typed_intrinsic
def transpose_16x16(
    _typing: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, target_stride: Any
) -> Any:
    """As `transpose_8x8`. It touches each cache line once, so rows may share a cache set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def address(first_arg: int, row: int) -> Any:
            array, offset, step = args[first_arg : first_arg + 3]
            data = context.make_array(signature.args[first_arg])(context, builder, array).data
            return builder.gep(data, [builder.add(offset, builder.mul(step, step.type(row)))])

        rows = [load_lanes(builder, address(0, row), None) for row in range(LANES)]
        for bit in (1, 2, 4, 8):  # each round swaps one bit of the row's number and the lane's
            low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
            for row in (row for row in range(LANES) if not row & bit):
                pair = rows[row], rows[row + bit]
                rows[row] = builder.shuffle_vector(*pair, _INTS(low))
                rows[row + bit] = builder.shuffle_vector(*pair, _INTS([n + bit for n in low]))
        for row in range(LANES):
            store_lanes(builder, rows[row], address(3, row), None)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit
