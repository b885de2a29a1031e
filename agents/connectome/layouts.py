"""The two layouts of a connectivity file, an edge list and a matrix, read into one form."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .annotations import FIELDS, positions
from .cells import holds_numbers, is_number, read_counts, read_ids, read_labels
from .tables import Column, Table, column_key

# Names as `column_key` gives them, with {} for pre or post. The earlier one wins.
_ENDS = (
    *("{}rootid", "{}ptrootid", "bodyid{}", "body{}", "{}bodyid", "{}synapticid", "{}id", "id{}"),
    *("{}", "{}synaptic", "{}neuron", "{}synapticneuron", "{}synapticindex"),
)
_PRE = (*(name.format("pre") for name in _ENDS), "source", "sourceid", "from")
_POST = (*(name.format("post") for name in _ENDS), "target", "targetid", "to")
_COUNT = (
    *("syncount", "weight", "connectivity", "count", "counts", "weights"),
    *("synapses", "synapsecount", "nsynapses", "numsynapses", "nsyn"),
)
_REGION = ("neuropil", "roi", "region")
_NEEDED = (
    ("the sender", _PRE, "'pre_root_id', 'bodyId_pre' or 'pre'"),
    ("the receiver", _POST, "'post_root_id', 'bodyId_post' or 'post'"),
    ("the count", _COUNT, "'syn_count', 'weight' or 'count'"),
)
# A narrower grid that is labelled on one side only could as well be an edge list.
_NARROWEST_HALF_LABELLED = 5


class Edges(NamedTuple):
    """One entry a row of the file. A matrix also fixes the neurons and their order, in `ids`."""

    pre: np.ndarray
    post: np.ndarray
    counts: np.ndarray
    ids: np.ndarray | None
    regions: Column | None
    labels: dict[str, dict[str, Column]]  # by field, then by "pre" or "post"


def is_edge_header(cells: Sequence[str]) -> bool:
    keys = set(map(column_key, cells))
    return sum(not keys.isdisjoint(names) for _, names, _ in _NEEDED) >= 2


def read_edges(table: Table) -> Edges:
    edges = None if is_edge_header(table.header) else _read_matrix(table)
    return edges or _read_edge_list(table)


def _read_edge_list(table: Table) -> Edges:
    for role, names, examples in _NEEDED:
        if not table.find(names):
            size = f"{len(table.header)} columns, {len(table.columns[0].values)} further rows"
            matrix = f"a square matrix ({size}) with the same labels, or none, on both sides"
            table.refuse_without(role, examples, f". Nor is it {matrix}")
    pre, post, count = (table.find(names)[0] for _, names, _ in _NEEDED)
    if not len(pre.values):
        table.refuse("there are no connections below the header")
    numbers = holds_numbers(pre) or holds_numbers(post)
    ends = read_ids(pre, numbers=numbers), read_ids(post, numbers=numbers)
    (counts,) = read_counts([count])
    regions = next(iter(table.find(_REGION)), None)
    return Edges(*ends, counts, None, regions, _label_columns(table))


def _label_columns(table: Table) -> dict[str, dict[str, Column]]:
    labels: dict[str, dict[str, Column]] = {}
    for field, keys in FIELDS.items():
        for end in ("pre", "post"):
            names = [name for key in keys for name in (key + end, end + key)]
            if (field, end) == ("transmitter", "pre"):
                names += keys  # a connection's transmitter is its sender's
            if columns := table.find(names):
                labels.setdefault(field, {})[end] = columns[0]
    return labels


def _read_matrix(table: Table) -> Edges | None:
    """None if the table is no matrix."""
    first, *others = columns = table.columns
    height, width = len(first.values), len(columns)
    if not others or not height:
        return None
    if not is_number(first.name) and _has_labels_on_both_sides(table):
        senders, receivers, columns = first, _header(table, 1), others
    elif height == width >= _NARROWEST_HALF_LABELLED and len(set(table.header)) == width:
        senders = receivers = _header(table, 0)
    elif not table.header_row:
        return None
    elif height + 1 == width and holds_numbers(_header(table, 0)):
        senders = receivers = None
        columns = [_with_first_row(table, index) for index in range(width)]
    elif height + 2 == width >= _NARROWEST_HALF_LABELLED and _is_index(_with_first_row(table, 0)):
        senders, *columns = (_with_first_row(table, index) for index in range(width))
        receivers = senders
    else:
        return None

    if senders is None or receivers is None:
        pre_ids = post_ids = np.arange(width)
    else:
        numbers = holds_numbers(senders) and holds_numbers(receivers)
        pre_ids, post_ids = _distinct_ids(senders, numbers), _distinct_ids(receivers, numbers)
    pre, counts = [], []
    # A pivot table leaves a cell empty where there is no connection.
    for values in read_counts(columns, blank_is_zero=senders is not None):
        pre.append(np.flatnonzero(values))
        counts.append(values[pre[-1]])
    post = np.repeat(post_ids, [len(rows) for rows in pre])
    ids = np.array(list(dict.fromkeys([*pre_ids, *post_ids])), pre_ids.dtype)
    return Edges(pre_ids[np.concatenate(pre)], post, np.concatenate(counts), ids, None, {})


def _has_labels_on_both_sides(table: Table) -> bool:
    """Sides that differ need other evidence, or an empty first cell would turn counts into ids."""
    side, top = table.columns[0], _header(table, 1)
    if holds_numbers(side) != holds_numbers(top):
        return False
    if holds_numbers(side) and column_key(side.name) not in _PRE:
        return set(read_ids(side, numbers=True)) == set(read_ids(top, numbers=True))
    named = not side.name or column_key(side.name) in _PRE
    return named or set(read_labels(side)) == set(read_labels(top))


def _is_index(column: Column) -> bool:
    return len(column.values.unique()) == len(column.values)


def _header(table: Table, start: int) -> Column:
    names = table.header[start:]
    return Column(table.path, "labels", pa.chunked_array([names]), [table.header_row] * len(names))


def _with_first_row(table: Table, index: int) -> Column:
    """A column of a file whose first row is data, not a header."""
    column = table.columns[index]
    values = pa.chunked_array([pa.array([column.name]), *column.values.chunks])
    rows = np.insert(column.rows, 0, table.header_row)
    return replace(column, name=str(index + 1), values=values, rows=rows)


def _distinct_ids(column: Column, numbers: bool) -> np.ndarray:
    ids = read_ids(column, numbers=numbers)
    for index in np.flatnonzero(positions(ids, ids) != np.arange(len(ids))):
        column.refuse(int(index), f"the label {ids[index]} stands twice")
    return ids
