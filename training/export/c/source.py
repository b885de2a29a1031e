"""Collects the tables and statements of `policy.c`.

Each number that a step computes has an id. Those that are needed get a place in one array, `v`.
"""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .kernels import KERNELS, LANES, SLICE


class Source:
    def __init__(self, ids: int) -> None:
        self.place, self.used = np.full(ids, -1), 0
        self.margin = SLICE  # at the end of `v`, for kernels that work on whole vectors
        self._tables: list[str] = []
        self._lines: list[str] = []
        self._depth = 1

    @property
    def work_size(self) -> int:
        return self.used + self.margin

    def line(self, *statements: str) -> None:
        self._lines += ["    " * self._depth + each for each in statements]

    @contextmanager
    def loop(self, counter: str, stop: int, start: int = 0) -> Iterator[None]:
        self.line(f"for (long {counter} = {start}; {counter} < {stop}; {counter}++) {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def each(self, count: int, *statements: str, vectorise: bool = False) -> None:
        """Run `statements` for each `i` below `count`."""
        whole = count - count % LANES if vectorise else 0
        for start, stop in (0, whole), (whole, count):
            if start < stop:
                with self.loop("i", stop, start):
                    self.line(*statements)

    def table(self, role: str, values: Any, bits: int | None = None) -> str:
        """The name of a new constant array, of floats or of the narrowest unsigned integers."""
        values, name = np.ravel(values), f"{role}_{len(self._tables)}"
        if values.dtype.kind == "f":
            kind, words = "float", literals(values)
        else:
            kind, words = f"uint{bits or bits_for(values.max())}_t", values.astype(str).tolist()
        width = 6 if kind == "float" else 16
        rows = (", ".join(words[at : at + width]) for at in range(0, len(words), width))
        body = ",\n    ".join(rows)
        self._tables.append(f"static const {kind} {name}[{len(words)}] = {{\n    {body}\n}};\n")
        return name

    def indexed(self, role: str, indices: np.ndarray) -> str:
        """An expression for `indices[i]`."""
        if (np.diff(indices) == 1).all():
            return f"{indices[0]} + i"
        return f"{self.table(role, indices)}[i]"

    def reserve(self, count: int) -> int:
        self.used += count
        return self.used - count

    def allocate(self, ids: np.ndarray) -> int:
        """Give `ids` places side by side, and return the first."""
        start = self.reserve(ids.size)
        self.place[ids.ravel()] = np.arange(start, self.used)
        return start

    def gathered(self, ids: np.ndarray) -> int:
        """Where `ids` lie side by side, after a copy if they did not."""
        places = self.place[ids]
        if (np.diff(places) == 1).all():
            return int(places[0])
        start = self.reserve(len(ids))
        self.each(len(ids), f"v[{start} + i] = v[{self.table('from', places)}[i]];")
        return start

    def text(self) -> str:
        body = "\n".join(self._lines)
        called = set(re.findall(r"(\w+)\(", body))
        headers = ["math", "stdint"] if called & {"expf", "sinf", "cosf"} else ["stdint"]
        limit = "    const float limit = tanh_limit;\n" if "fast_tanh" in called else ""
        return "\n".join(
            [
                comment("Written by sparsefly. policy.h says how to call it."),
                '#include "policy.h"\n',
                "".join(f"#include <{name}.h>\n" for name in headers),
                *(kernel for name, kernel in KERNELS.items() if name in called),
                *self._tables,
                "void policy_step(const float *observation, float *state, float *action)\n{",
                f"{limit}    float v[{self.work_size}];",
                *(f"    (void){name};" for name in ("observation", "state") if name not in body),
                body,
                "}\n",
            ]
        )


def bits_for(largest: int) -> int:
    return next(bits for bits in (8, 16, 32) if largest < 2**bits)


def literals(values: Any) -> list[str]:
    """The shortest text that gives each float32 back."""
    with np.errstate(over="ignore"):
        values = np.ravel(values).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("the policy holds a number that is not finite in float32")
    return [f"{each}f" for each in values.astype(str).tolist()]


def literal(value: float) -> str:
    return literals(value)[0]


def comment(text: str) -> str:
    return "/* " + "\n   ".join(textwrap.wrap(text, 94)) + " */"
