"""From downloaded files to a `Connectome`."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse

from ..checks import NonNegative, checked
from .annotations import align, positions, read_annotations
from .cells import read_labels
from .layouts import Edges, is_edge_header, read_edges
from .tables import pc, read_table
from .wiring import Connectome, Neurons, as_list, first_known, match_labels

File = str | os.PathLike[str]


@checked
def load_connectome(
    path: File,
    *,
    annotations: File | Iterable[File] | None = None,
    types: Neurons | None = None,
    regions: str | Iterable[str] | None = None,
    min_count: NonNegative = 0,
) -> Connectome:
    """Read an edge list, or a matrix with presynaptic rows, from text, gzip, Parquet or Feather.

    `annotations` are files of types and transmitters; where they disagree, the first one wins.
    `types` chooses neurons, as `Connectome.find` does. `regions` chooses synapses if the edge list
    has a region column, and otherwise neurons by their annotated region. Repeated pairs are summed,
    and then those with fewer than `min_count` synapses are dropped.

    A file may hold up to 2 GiB (after gunzip), 200 million rows and 25,000 columns.
    """
    edges = read_edges(read_table(Path(path).expanduser(), is_edge_header))
    numeric_ids = edges.pre.dtype.kind == "i"
    sources = [
        read_annotations(Path(file).expanduser(), numeric_ids=numeric_ids)
        for file in ([] if annotations is None else as_list(annotations))
    ]
    ids = edges.ids
    if ids is None:
        annotated = [source.ids for source in sources if source.ids is not None]
        # Whole-brain tables are mostly unannotated fragments, which no type can choose.
        only_annotated = types is not None and annotated and set(edges.labels) <= {"transmitter"}
        ids = _sorted_ids(annotated if only_annotated else [edges.pre, edges.post])
    pre, post = positions(edges.pre, ids), positions(edges.post, ids)

    labels = [align(source, ids, in_file_order=edges.ids is not None) for source in sources]
    labels.append(_labels_in_edge_list(edges, {"pre": pre, "post": post}, len(ids)))
    fields = {
        name: first_known([known.get(name) for known in labels], len(ids))
        for name in sorted({name for known in labels for name in known})
    }

    rows = np.ones(len(pre), bool)
    if regions is not None and edges.regions is not None:
        rows = _in_regions(read_labels(edges.regions), regions)
    present = np.full(len(ids) + 1, edges.ids is not None)  # the spare place takes the -1s
    present[pre[rows]] = present[post[rows]] = True
    present = present[:-1]
    if not present.any():
        raise ValueError(f"no annotated id is in {path}. Are the files from one release?")
    if regions is not None and edges.regions is None:
        if "region" not in fields:
            raise ValueError(f"neither {path} nor its annotations have a region column")
        present &= _in_regions(fields["region"], regions)

    rows &= (pre >= 0) & (post >= 0)
    values = edges.counts[rows]
    values = values if (values % 1).any() else values.astype(np.int64)
    counts = sparse.csr_array((values, (pre[rows], post[rows])), shape=(len(ids), len(ids)))
    fields = {name: text[present] for name, text in fields.items()}
    whole = Connectome(ids[present], counts[present][:, present], annotations=fields)
    chosen = whole.select(types, min_count=min_count)
    if whole.counts.nnz and not chosen.counts.nnz:
        raise ValueError(f"types={types!r} and min_count={min_count} leave no connection in {path}")
    return chosen


def _sorted_ids(columns: list[np.ndarray]) -> np.ndarray:
    return np.sort(pc.unique(pa.chunked_array(columns)).to_numpy(zero_copy_only=False))


def _in_regions(labels: np.ndarray, regions: str | Iterable[str]) -> np.ndarray:
    matches = [match_labels(labels, str(region), "region") for region in as_list(regions)]
    if not matches:
        raise ValueError("regions is empty. Leave it out to keep every region")
    return np.any(matches, axis=0)


def _labels_in_edge_list(
    edges: Edges, ends: dict[str, np.ndarray], size: int
) -> dict[str, np.ndarray]:
    """Rows may disagree about a neuron, so it gets the label that most of its synapses carry."""
    fields = {}
    for name, columns in edges.labels.items():
        labels = np.concatenate([read_labels(column) for column in columns.values()])
        neurons = np.concatenate([ends[end] for end in columns])
        names = _sorted_ids([labels, np.array([""], object)])
        codes = positions(labels, names)
        voting = (neurons >= 0) & (codes > 0)
        weights = np.tile(edges.counts, len(columns))[voting] + 1e-9  # a count of 0 still names it
        votes = sparse.csr_array((weights, (neurons[voting], codes[voting])), (size, len(names)))
        fields[name] = names[votes.argmax(axis=1)]
    return fields
