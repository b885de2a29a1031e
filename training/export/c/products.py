"""Stores a matrix whole or by its active weights, and writes its product with a vector."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import avx512
from .kernels import BLOCK, SLICE
from .source import Source, bits_for

Call = Callable[[str, str], None]
"""Writes y = bias + W x, given the C pointers x and y."""

_LEAST_SAVING = 2  # in bytes. A whole matrix is vectorised, and so is several times faster a weight


def product(c: Source, matrix: Any, bias: np.ndarray) -> tuple[np.ndarray, Call]:
    """The order in which the rows of the CSR `matrix` come out, and what writes the call."""
    rows, columns = matrix.shape
    counts = np.diff(matrix.indptr)
    order = np.argsort(-counts, kind="stable")
    lengths = counts[order[::SLICE]]
    bits = bits_for(max(columns - 1, lengths[0]))
    if not columns:
        name = c.table("bias", bias)
        return np.arange(rows), lambda x, y: c.each(rows, f"({y})[i] = {name}[i];")
    if _LEAST_SAVING * SLICE * lengths.sum() * (32 + bits) > rows * columns * 32:
        return np.arange(rows), _whole(c, matrix.toarray(), bias)
    return order, _sliced(c, matrix[order].sorted_indices(), bias[order], lengths, bits)


def _whole(c: Source, matrix: np.ndarray, bias: np.ndarray) -> Call:
    rows, columns = matrix.shape
    cut, calls = rows - rows % BLOCK, []
    blocks = matrix[:cut].reshape(-1, BLOCK, columns).swapaxes(1, 2)
    for kernel, weights, start, stop in (
        ("dense", blocks, 0, cut),
        ("dots", matrix[cut:], cut, rows),
    ):
        if start < stop:
            tables = f"{c.table('weight', weights)}, {c.table('bias', bias[start:stop])}"
            end = f" + {start});" if start else ");"
            calls.append((f"{kernel}({tables}, {stop - start}, {columns}", end))
    return lambda x, y: c.line(*(f"{start}, {x}, {y}{end}" for start, end in calls))


def _sliced(c: Source, matrix: Any, bias: np.ndarray, lengths: np.ndarray, bits: int) -> Call:
    row = np.repeat(np.arange(len(bias)), np.diff(matrix.indptr))
    entry = (lengths.cumsum() - lengths)[row // SLICE] + np.arange(matrix.nnz) - matrix.indptr[row]
    kernel, entries = f"sparse{bits}", lengths.sum()
    if bits == 8 and entries > avx512.CALL_COST + avx512.SLICE_COST * len(lengths):
        kernel, entries, c.margin = "shuffled", entries + avx512.OVERRUN, avx512.INPUTS
    weights, columns = np.zeros((entries, SLICE)), np.zeros((entries, SLICE), int)
    weights[entry, row % SLICE], columns[entry, row % SLICE] = matrix.data, matrix.indices
    tables = (
        c.table("weight", weights),
        c.table("column", columns, bits),
        c.table("length", lengths, bits),
        c.table("bias", np.pad(bias, (0, -len(bias) % SLICE))),
    )
    return lambda x, y: c.line(f"{kernel}({', '.join(tables)}, {len(lengths)}, {x}, {y});")
