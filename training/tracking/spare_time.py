"""Runs a helper process only on processor time that nothing else wants.

Training's threads wait for one another, so a helper that takes a core from one of them stalls them
all. At idle priority it fills their pauses instead. Only Linux has that priority.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil

_LOOK_SECONDS, _LOOKS = 0.25, 8
_LEAST_SHARE = 0.05  # of one core


def yield_to_others(thread: int) -> None:
    """Only root can undo this, so a thread that gets no time has to be replaced."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def watch_for_starving(pid: int, on_starving: Callable[[], None]) -> None:
    if sys.platform == "linux":
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            threading.Thread(target=_watch, args=(process, on_starving), daemon=True).start()


def _watch(process: psutil.Process, on_starving: Callable[[], None]) -> None:
    used: deque[float] = deque(maxlen=_LOOKS + 1)  # at each look since it last had nothing to do
    with suppress(psutil.Error):  # it has ended
        while (status := process.status()) != psutil.STATUS_ZOMBIE:
            if status != psutil.STATUS_RUNNING:
                used.clear()
            used.append(sum(process.cpu_times()[:2]))
            if len(used) > _LOOKS and used[-1] - used[0] < _LEAST_SHARE * _LOOKS * _LOOK_SECONDS:
                on_starving()
                return
            time.sleep(_LOOK_SECONDS)
