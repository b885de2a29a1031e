"""The stages of a step. Each knows what its needed results depend on, and writes just those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ....agents.backends.rule import Term
from .products import product
from .source import Source, literal

Ids = np.ndarray

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "truediv": "{} / {}",
    "tanh": "fast_tanh({}, limit)",
    "sigmoid": "0.5f + 0.5f * fast_tanh(0.5f * {}, limit)",
    "relu": "relu({})",
    "exp": "expf({})",
    "sin": "sinf({})",
    "cos": "cosf({})",
}


class Stage(Protocol):
    def require(self, needed: np.ndarray) -> None:
        """Set the flag of each id that is read to compute those whose flags are set."""

    def write(self, c: Source, needed: np.ndarray) -> None: ...


@dataclass
class Sense:
    """Reads `observation[sources]`, and scales it. Where `options` is a number, tests for that."""

    outputs: Ids
    sources: np.ndarray
    options: np.ndarray
    gain: np.ndarray
    mean: np.ndarray | None = None
    limit: float = np.inf

    def require(self, needed: np.ndarray) -> None:
        pass

    def write(self, c: Source, needed: np.ndarray) -> None:
        is_used, is_real, start = needed[self.outputs], np.isnan(self.options), c.used
        reals, choices = np.flatnonzero(is_used & is_real), np.flatnonzero(is_used & ~is_real)
        for inputs in filter(len, (reals, choices)):
            value = f"observation[{c.indexed('source', self.sources[inputs])}]"
            if inputs is choices:
                value = f"{value} == {c.table('option', self.options[inputs])}[i] ? 1.0f : 0.0f"
            c.each(len(inputs), f"v[{c.allocate(self.outputs[inputs])} + i] = {value};")
        used, x = np.r_[reals, choices], f"v[{start} + i]"
        if self.mean is not None and len(used):
            coarse = self.mean[used].astype(np.float32)  # two floats, so that no digit is lost
            parts = filter(np.any, (coarse, self.mean[used] - coarse))
            centred = " - ".join([x, *(f"{c.table('mean', part)}[i]" for part in parts)])
            scaled = f"({centred}) * {c.table('gain', self.gain[used])}[i]"
            limits = f"{literal(-self.limit)}, {literal(self.limit)}"
            c.each(len(used), f"{x} = clamp({scaled}, {limits});", vectorise=True)
        elif (self.gain[used] != 1).any():
            c.each(len(used), f"{x} *= {c.table('gain', self.gain[used])}[i];", vectorise=True)


@dataclass
class Affine:
    """`outputs[p] = activation(bias + matrix @ inputs[p])`. A convolution has many positions p."""

    outputs: Ids
    inputs: Ids
    matrix: Any  # CSR, with no stored zero
    bias: np.ndarray
    activation: str | None = None

    def _used(self, needed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions, rows and columns."""
        wanted = needed[self.outputs]
        is_read = np.zeros(self.matrix.shape[1], bool)
        is_read[self.matrix.indices[np.repeat(wanted.any(0), np.diff(self.matrix.indptr))]] = True
        return np.flatnonzero(wanted.any(1)), np.flatnonzero(wanted.any(0)), np.flatnonzero(is_read)

    def require(self, needed: np.ndarray) -> None:
        positions, _, columns = self._used(needed)
        needed[self.inputs[positions][:, columns]] = True

    def write(self, c: Source, needed: np.ndarray) -> None:
        positions, rows, columns = self._used(needed)
        if not len(rows):
            return
        columns = columns[c.place[self.inputs[positions[0], columns]].argsort()]
        inputs = self.inputs[positions][:, columns]
        order, call = product(c, self.matrix[rows][:, columns], self.bias[rows])
        outputs = self.outputs[positions][:, rows[order]]
        if len(positions) == 1:
            x = c.gathered(inputs[0]) if len(columns) else 0
            call(f"v + {x}", f"v + {(y := c.allocate(outputs))}")
        else:
            x, y = c.reserve(len(columns)), c.allocate(outputs)
            with c.loop("p", len(positions)):
                if len(columns):
                    patch = f"{c.table('patch', c.place[inputs])}[p * {len(columns)} + i]"
                    c.each(len(columns), f"v[{x} + i] = v[{patch}];")
                call(f"v + {x}", f"v + {y} + p * {len(rows)}")
        if self.activation:
            value = _EXPRESSIONS[self.activation].format(f"v[{y} + i]")
            c.each(outputs.size, f"v[{y} + i] = {value};", vectorise=True)


@dataclass
class Memory:
    """One layer's state: read, given to `drives`, and replaced by a rule for each unit alone.

    Each array is [part, unit]. `rule` is in the symbols `gate`, `constant` and `state`.
    """

    places: np.ndarray  # in `state`
    before: Ids
    drives: Sequence[Affine]
    gates: Ids
    constants: np.ndarray
    rule: Sequence[Any]
    after: Ids
    repeats: int = 1

    def require(self, needed: np.ndarray) -> None:
        live = needed[self.after].any(0) | needed[self.before].any(0)
        for ids in self.before, self.gates, self.after:
            needed[ids[:, live]] = True
        for drive in self.drives:
            drive.require(needed)

    def write(self, c: Source, needed: np.ndarray) -> None:
        if not (live := needed[self.after[0]]).any():
            return
        if self.repeats == 1:
            self._write_once(c, needed, live)
        else:
            with c.loop("repeat", self.repeats):
                self._write_once(c, needed, live)

    def _write_once(self, c: Source, needed: np.ndarray, live: np.ndarray) -> None:
        units, places = int(live.sum()), self.places[:, live].ravel()
        stored = f"state[{c.indexed('unit', places)}]"
        before = c.allocate(self.before[:, live])
        c.each(len(places), f"v[{before} + i] = {stored};")
        for drive in self.drives:
            drive.write(c, needed)
        names, statements = {}, []

        def operand(kind: str, part: int) -> str:
            if kind == "constant":
                return f"{c.table('constant', self.constants[part, live])}[i]"
            start = c.gathered(self.gates[part, live]) if kind == "gate" else before + part * units
            return f"v[{start} + i]"

        def name(y: Any) -> str:
            if type(y) is not Term:
                return literal(y)
            if y not in names:
                if y.op == "symbol":
                    value = operand(*y.args)
                else:
                    value = _EXPRESSIONS[y.op].format(*map(name, y.args))
                names[y] = f"t{len(names)}"
                statements.append(f"const float {names[y]} = {value};")
            return names[y]

        results = list(map(name, self.rule))
        starts = [c.allocate(ids[live]) for ids in self.after]
        statements += [f"v[{at} + i] = {y};" for at, y in zip(starts, results, strict=True)]
        c.each(units, *statements, vectorise=True)
        c.each(len(places), f"{stored} = v[{starts[0]} + i];")
