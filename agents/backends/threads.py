"""How many threads a run's kernels get, on a machine that others use too.

Threads meet thousands of times a second, so one that shares its core holds up all the others.
Kernels give the same result on any number of threads, and take only the cores that are free.
Torch's sums depend on its number of threads, so that never follows the load.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import joblib
import psutil
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

_WINDOW = 0.25  # seconds; the system counts in hundredths
_NOISE = 0.3  # of a core, that others may take from one which still counts as free
_SMALL = 128 * 128  # weights in a layer, up to which torch gains little from a second thread

_team: ContextVar[int | None] = ContextVar("team", default=None)


def kernel_threads() -> int:
    return _team.get() or torch.get_num_threads()


class Reading(NamedTuple):
    """In seconds."""

    wall: float
    others: float  # spent by other processes, on the cores that this one may use
    cores: int


def read_load() -> Reading:
    times, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    ours = [each for core, each in enumerate(times) if core in allowed]
    busy = sum(each.user + each.system + getattr(each, "nice", 0.0) for each in ours)
    return Reading(time.monotonic(), busy - time.process_time(), len(ours))


class Governor:
    """Follows the machine's load. It starts at one thread, which is never far wrong."""

    def __init__(self, parameters: Iterable[Tensor] | None) -> None:
        """Torch is held to one thread if all that it computes is on `parameters`, and small."""
        are_small = (not is_lazy(p) and p.numel() <= _SMALL for p in parameters or ())
        self._holds_torch = parameters is not None and all(are_small)
        self._free, self._quota, self._last = 1, joblib.cpu_count(), read_load()

    def free_cores(self) -> int:
        if time.monotonic() >= self._last.wall + _WINDOW:
            last, now = self._last, read_load()
            taken = (now.others - last.others) / (now.wall - last.wall)
            free = math.floor(now.cores - max(taken, 0.0) + _NOISE)
            self._free, self._last = max(min(free, self._quota), 1), now
        return self._free

    @contextmanager
    def governing(self) -> Iterator[None]:
        """Torch's own number of threads is the most that the kernels get."""
        if (most := torch.get_num_threads()) == 1:
            yield
            return
        token = _team.set(min(most, self.free_cores()))
        if self._holds_torch:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if self._holds_torch:
                torch.set_num_threads(most)
            _team.reset(token)
