"""How the sparse kernels lay out a matrix's edges, and a batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .launch import kernel
from .simd import LANES, splat, store, transpose_8x8

WIDE = 4 * LANES  # samples in a tile: as many sums as fit in AVX2's registers
BLOCK = 128  # matrix rows that are summed together
_PANEL = 128  # the features of a wide tile that fit in a 32 kB cache
_RUN = 8  # edges that are worth loading and storing a row's sums for


def tile_width(samples: int) -> int:
    return LANES if samples <= 2 * LANES else WIDE


class Runs(NamedTuple):
    """A matrix's edges in the order that the kernels visit them. A run is edges of one row.

    `indices` holds the first run of each block of rows, each run's row within its block, each
    run's first edge, and each edge's column. `order` gives each edge's number in the caller's
    list, and is None if the two agree.
    """

    indices: tuple[Any, Any, Any, Any]
    order: Any
    height: int
    edges: int


def cut_into_runs(rows: Tensor, columns: Tensor, shape: tuple[int, int], width: int) -> Runs:
    """The layout for tiles of `width` samples.

    A narrow tile fits in the fastest cache, so each row is one run. A wide one is visited a panel
    of columns at a time, and there runs of one length come together, so that the processor
    predicts where each loop ends.
    """
    row, column, edges = rows.numpy(), columns.numpy(), len(rows)
    panel = max(_PANEL, _RUN * shape[0] * shape[1] // max(edges, 1))
    if width == WIDE and 2 * panel <= shape[1]:
        cell = row // BLOCK * shape[1] + column // panel
        _, run, lengths = np.unique(
            cell * BLOCK + row % BLOCK, return_inverse=True, return_counts=True
        )
        key = (cell * (panel + 1) + lengths[run]) * BLOCK + row % BLOCK
    else:
        key = row
    order = None
    if (np.diff(key) < 0).any():
        order = key.argsort(kind="stable")
        key, row, column = key[order], row[order], column[order]
    firsts = np.flatnonzero(np.diff(key, prepend=-1))
    blocks = np.searchsorted(row[firsts] // BLOCK, np.arange(-(-shape[0] // BLOCK) + 1))
    parts = blocks, row[firsts] % BLOCK, np.append(firsts, edges), column
    # Unsigned, or Numba tests every index for being negative.
    indices: Any = tuple(part.astype(np.uint32) for part in parts)
    return Runs(indices, None if order is None else torch.from_numpy(order), shape[0], edges)


@kernel
def pack(x: Any, turned: bool, sample: int, feature: int, features: int, tile: Any) -> None:
    """tile[j, i] = x[sample + i, feature + j], and zero past the end of the batch.

    If `turned`, the array given is the transpose of x.
    """
    width, stride = tile.shape[1], x.shape[1]
    count = min(width, x.shape[1 if turned else 0] - sample)
    if count < width:
        for offset in range(0, features * width, LANES):
            store(tile, offset, splat(0.0))
    if turned:
        for j in range(features):
            source, target = x[feature + j, sample:], tile[j]
            for i in range(count):
                target[i] = source[i]
        return
    # Eight long rows at a time, which the processor can prefetch.
    for i in range(0, count & -8, 8):
        for j in range(0, features & -8, 8):
            start = (sample + i) * stride + feature + j
            transpose_8x8(x, start, stride, tile, j * width + i, width)
    for i in range(count):
        for j in range(features & -8 if i < count & -8 else 0, features):
            tile[j, i] = x[sample + i, feature + j]


@kernel
def unpack(tile: Any, sample: int, feature: int, features: int, out: Any) -> None:
    """The reverse of `pack`."""
    width, stride = tile.shape[1], out.shape[1]
    count = min(width, len(out) - sample)
    for i in range(0, count & -8, 8):
        for j in range(0, features & -8, 8):
            to = (sample + i) * stride + feature + j
            transpose_8x8(tile, j * width + i, width, out, to, stride)
    for i in range(count):
        for j in range(features & -8 if i < count & -8 else 0, features):
            out[sample + i, feature + j] = tile[j, i]
