"""A generated wiring to try things on. It is not data from any animal."""

import numpy as np

from .wiring import Connectome

_SIZES = {"P": 50, "K": 100, "O": 30, "APL": 1}


def synthetic_mushroom_body(*, seed: int = 0) -> Connectome:
    """Random wiring in the shape, and about the size, of one larval mushroom body.

    Each of 100 Kenyon cells (type K) samples 2 to 7 of 50 projection neurons (P) and reaches about
    half of 30 output neurons (O). One inhibitory cell (APL) hears and answers every Kenyon cell,
    and the outputs, half of them inhibitory, are loosely joined to one another.
    """
    rng = np.random.default_rng(seed)
    types = np.repeat(list(_SIZES), list(_SIZES.values()))
    projection, kenyon, output, apl = (np.flatnonzero(types == name) for name in _SIZES)
    wired = np.zeros((len(types), len(types)), bool)
    for cell in kenyon:
        wired[rng.choice(projection, rng.integers(2, 8), replace=False), cell] = True
    wired[np.ix_(kenyon, output)] = rng.random((len(kenyon), len(output))) < 0.5
    wired[np.ix_(output, output)] = rng.random((len(output), len(output))) < 0.1
    wired[np.ix_(kenyon, apl)] = wired[np.ix_(apl, kenyon)] = True
    np.fill_diagonal(wired, False)
    transmitters = np.full(len(types), "acetylcholine", object)
    transmitters[apl] = transmitters[output[::2]] = "gaba"
    counts = wired * rng.geometric(0.25, wired.shape)
    annotations = {"type": types, "transmitter": transmitters}
    return Connectome(np.arange(len(types)), counts, annotations=annotations)
