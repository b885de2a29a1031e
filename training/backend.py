"""Gives agents and envs one backend, as neither package knows the other."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..agents import seam
from ..agents.backends import Backend
from ..envs import backend as envs


@contextmanager
def serving(backend: Backend) -> Iterator[None]:
    token = envs.active.set(backend)
    try:
        with seam.using(backend):
            yield
    finally:
        envs.active.reset(token)
