"""How many threads a run's kernels get, on a machine that others use too.

Threads meet thousands of times a second, so one that shares its core holds up all the others.
Kernels give the same result on any number of threads, and take only the cores that are free.
Torch's sums depend on its number of threads, so beside the kernels it always gets one.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import joblib
import psutil
import torch

_WINDOW = 0.25  # seconds; the system counts in hundredths
_NOISE = 0.3  # of a core, that others may take from one which still counts as free


class _Team(NamedTuple):
    kernels: int
    torch: int  # before it was held to one


_team: ContextVar[_Team | None] = ContextVar("team", default=None)


def kernel_threads() -> int:
    team = _team.get()
    return torch.get_num_threads() if team is None else team.kernels


@contextmanager
def torch_threads() -> Iterator[None]:
    """Gives torch its threads back, for a stage that no kernel serves."""
    team, held = _team.get(), torch.get_num_threads()
    token = _team.set(None)
    torch.set_num_threads(held if team is None else team.torch)
    try:
        yield
    finally:
        torch.set_num_threads(held)
        _team.reset(token)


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

    def __init__(self) -> None:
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
        token = _team.set(_Team(min(most, self.free_cores()), most))
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(most)
            _team.reset(token)
