"""Compiles a cell's rule to vector code: its step, its tangent and its gradient.

LLVM takes milliseconds for that, where Numba would take seconds. The loops over time get the
functions by address, so they are compiled once for all cells.
"""

# pyright: reportArgumentType=false, reportOptionalMemberAccess=false, reportAttributeAccessIssue=false
import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from ..rule import Rule, Term, evaluate, symbols, term
from .dense import TANH_LIMIT, tanh_ratio
from .simd import FLOATS, LANES, first_lanes, load_lanes, repeated, store_lanes

_INDEX, _POINTER = ir.IntType(64), ir.FloatType().as_pointer()
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
_TRACE = ("constant", "before", "after", "saved")


class RuleCode(NamedTuple):
    """Addresses, of functions with a `_signature`.

    The derivatives replace `d_state`, and don't clear it by `keep`.
    """

    step: int  # on the trace and the gates
    tangent: int  # on the trace, and the tangents of the gates, the constants and the state
    gradient: int  # on the trace and their gradients. That of the constants is added to.
    saved: int  # values for each unit and step
    engine: Any  # which owns the code


@cache
def compiled(rule: Rule) -> RuleCode:
    saved, (keep,), states = rule.saved(), symbols("keep", 1), len(rule.state)
    carried = {s: b * keep for s, b in zip(rule.state, symbols("before", states), strict=True)}
    places = *symbols("after", states), *symbols("saved", len(saved))
    written = [*rule.following, *saved]
    step = dict(zip(places, evaluate(written, carried), strict=True))
    known = carried | dict(zip(written, places, strict=True))
    slopes = [evaluate(row, known) for row in rule.slopes()]

    d_constants, d_state = symbols("d_constant", len(rule.constants)), symbols("d_state", states)
    d_inputs = *symbols("d_gate", len(rule.gates)), *d_constants, *d_state
    tangent = {d: _dot(row, d_inputs) for d, row in zip(d_state, slopes, strict=True)}
    columns = zip(d_inputs, zip(*slopes, strict=True), strict=True)
    gradient = {d: _dot(column, d_state) + d * (d in d_constants) for d, column in columns}

    module, derivative = ir.Module(), (*_TRACE, "d_gate", "d_constant", "d_state")
    _define(module, "step", (*_TRACE, "gate"), step)
    _define(module, "tangent", derivative, tangent)
    _define(module, "gradient", derivative, gradient)
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()  # Numba's choice
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
    module.triple = triple
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    address = engine.get_function_address
    return RuleCode(address("step"), address("tangent"), address("gradient"), len(saved), engine)


def _dot(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return sum(map(operator.mul, a, b))


def _signature(operands: int) -> ir.FunctionType:
    """Units, rows and `keep`. Then each operand's data, and its strides by part and by row."""
    arguments = [_INDEX, _INDEX, _POINTER, *[_POINTER, _INDEX, _INDEX] * operands]
    return ir.FunctionType(ir.VoidType(), arguments)


def _define(module: Any, name: str, operands: Sequence[str], writes: Mapping[Term, Any]) -> None:
    function = ir.Function(module, _signature(len(operands)), name)
    builder, (units, rows, keep, *rest) = ir.IRBuilder(function.append_basic_block()), function.args
    arrays = {operand: rest[3 * index : 3 * index + 3] for index, operand in enumerate(operands)}
    whole = builder.and_(units, _INDEX(-LANES))
    with cgutils.for_range(builder, rows) as loop:
        carry = repeated(builder, builder.load(builder.gep(keep, [loop.index])), FLOATS)
        with cgutils.for_range_slice(builder, _INDEX(0), whole, _INDEX(LANES)) as (unit, _):
            _Lanes(builder, arrays, loop.index, unit, carry, None).write(writes)
        with builder.if_then(builder.icmp_signed("<", whole, units)):
            mask = first_lanes(builder, builder.sub(units, whole))
            _Lanes(builder, arrays, loop.index, whole, carry, mask).write(writes)
    builder.ret_void()


class _Lanes:
    """Emits terms for neighbouring units of one row."""

    def __init__(
        self, builder: Any, arrays: Any, row: Any, unit: Any, keep: Any, mask: Any
    ) -> None:
        self._builder, self._arrays, self._row, self._unit = builder, arrays, row, unit
        self._mask, self._values = mask, {symbols("keep", 1)[0]: keep}

    def write(self, writes: Mapping[Term, Any]) -> None:
        """After all reads, so that an operand may be replaced."""
        for symbol, value in zip(writes, list(map(self._value, writes.values())), strict=True):
            store_lanes(self._builder, value, self._address(*symbol.args), self._mask)

    def _address(self, operand: str, part: int) -> Any:
        b, (data, by_part, by_row) = self._builder, self._arrays[operand]
        offset = b.add(b.mul(by_part, _INDEX(part)), b.mul(by_row, self._row))
        return b.gep(b.gep(data, [offset]), [self._unit])

    def _value(self, y: Any) -> Any:
        if type(y) is not Term:
            return FLOATS([y] * LANES)
        if y not in self._values:
            self._values[y] = self._emit(y.op, *y.args)
        return self._values[y]

    def _emit(self, op: str, x: Any, other: Any = None) -> Any:
        builder, value = self._builder, self._value
        match op:
            case "symbol":
                return load_lanes(builder, self._address(x, other), self._mask)
            case "sigmoid":
                return value(0.5 + 0.5 * (0.5 * x).tanh())
            case "tanh":
                return value(tanh_ratio.py_func(term("<", term(">", x, TANH_LIMIT), -TANH_LIMIT)))
            case "relu":
                return value(term("<", x, 0))
            case "sign":  # of a relu
                is_active = builder.fcmp_ordered(">", value(x), value(0.0))
                return builder.select(is_active, value(1.0), value(0.0))
            case "<" | ">":  # x, or the limit that it is beyond. NaN comes through.
                is_beyond = builder.fcmp_ordered(op, value(x), value(other))
                return builder.select(is_beyond, value(other), value(x))
        return getattr(builder, _INSTRUCTIONS[op])(value(x), value(other), flags=("contract",))
