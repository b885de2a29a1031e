"""Fly tasks and Gymnasium envs, as batched TorchRL envs."""

from .drawing import plot_flights
from .flights import record_flights
from .fly import FlyEnv
from .gym.tasks import register_tasks as _register_tasks
from .registry import make_env
from .task import Start, Step, Task

__all__ = ["FlyEnv", "Start", "Step", "Task", "make_env", "plot_flights", "record_flights"]

_register_tasks()
