"""Null models of a wiring diagram. Matrices are sparse and indexed [pre, post].

With `same_neurons`, rows and columns are the same cells: self-connections then stay as they are,
and no new one is made. Without it the matrix joins two layers.
"""

from typing import Any

import numpy as np
from scipy import sparse

_SWAP_ROUNDS = 22  # about ten attempted swaps a connection, as is usual


def shuffle_edges(counts: Any, rng: np.random.Generator, *, same_neurons: bool = True) -> Any:
    """Swap targets, a→b and c→d becoming a→d and c→b, wherever that repeats no connection.

    In- and out-degrees are kept, and each count stays with its sender (Maslov and Sneppen, 2002).
    """
    edges = counts.tocoo()
    pre, post = edges.row.astype(np.int64), edges.col.astype(np.int64)
    free = np.flatnonzero((pre != post) | (not same_neurons))
    for _ in range(_SWAP_ROUNDS):
        # Some sit out, or a tiny graph would swap to and fro in step with the rounds.
        pairs = rng.binomial(len(free) // 2, 0.9)
        movers = rng.permutation(free)[: 2 * pairs].reshape(2, pairs)
        targets = post[movers[::-1]]
        wanted = pre[movers] * counts.shape[1] + targets
        taken = np.concatenate([wanted.ravel(), pre * counts.shape[1] + post])
        allowed = ~_is_repeated(taken)[: wanted.size].reshape(wanted.shape)
        if same_neurons:
            allowed &= pre[movers] != targets
        swap = allowed.all(axis=0)
        post[movers[:, swap]] = targets[:, swap]
    return sparse.csr_array((edges.data, (pre, post)), shape=counts.shape)


def random_like(counts: Any, rng: np.random.Generator, *, same_neurons: bool = True) -> Any:
    """The same counts at places drawn uniformly."""
    edges = counts.tocoo()
    pre, post = edges.row.copy(), edges.col.copy()
    free = (pre != post) | (not same_neurons)
    rows, choices = counts.shape[0], counts.shape[1] - same_neurons
    places = rng.choice(rows * choices, size=int(free.sum()), replace=False)
    pre[free], post[free] = np.divmod(places, max(choices, 1))
    if same_neurons:
        post[free] += post[free] >= pre[free]  # step over the diagonal
    return sparse.csr_array((edges.data, (pre, post)), shape=counts.shape)


def _is_repeated(keys: np.ndarray) -> np.ndarray:
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return sizes[group] > 1
