"""First weights for a wiring. Matrices here are sparse and indexed [post, pre], as layers are."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph

_RADIUS = 0.9  # activity in a loop fades, but slowly


def initial_weights(counts: Any, signs: np.ndarray | None) -> Any:
    """Signed counts, or Gaussian weights if there are no `signs`, given `counts` [pre, post].

    Each neuron's inputs have a sum of squares of 1, so that signals keep their size.
    """
    weights: Any = sparse.csr_array(counts.T, dtype=np.float64).sorted_indices()
    # Drawn in every mode, so that the layers made afterwards start the same in all of them.
    noise = torch.randn(weights.nnz, dtype=torch.float64).numpy()
    weights.data = noise if signs is None else weights.data * signs[weights.indices]
    norms = np.sqrt((weights * weights).sum(axis=1))
    weights.data /= np.repeat(norms, np.diff(weights.indptr))
    return weights


def damp_loops(weights: Any) -> Any:
    """Bring the spectral radius down to about 0.9.

    Only edges that lie on a loop bear on the eigenvalues, so the others keep their strength.
    """
    _, component = csgraph.connected_components(weights, connection="strong")
    on_loop = np.repeat(component, np.diff(weights.indptr)) == component[weights.indices]
    loops = weights.copy()
    loops.data *= on_loop
    damped = weights.copy()
    damped.data[on_loop] *= _RADIUS / max(_spectral_radius(loops), _RADIUS)
    return damped


def _spectral_radius(matrix: Any, steps: int = 60) -> float:
    """The rate at which powers grow. Unlike an eigensolver, it copes with a ring of equal peaks."""
    vector, growth = np.random.default_rng(0).normal(size=matrix.shape[0]), []
    for _ in range(steps):
        vector = matrix @ vector
        growth.append(np.linalg.norm(vector))
        if not growth[-1]:
            return 0.0
        vector /= growth[-1]
    return float(np.exp(np.log(growth[steps // 2 :]).mean()))
