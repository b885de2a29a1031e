"""Fly tasks and Gymnasium envs, as batched TorchRL envs."""

import sys
from importlib import import_module

from .drawing import plot_flights
from .flights import record_flights
from .fly import FlyEnv
from .registry import make_env, register_task
from .task import Start, Step, Task

__all__ = [
    "FlyEnv",
    "Start",
    "Step",
    "Task",
    "make_env",
    "plot_flights",
    "record_flights",
    "register_task",
]

# Pickles and stored Gymnasium entry points name the files in which their classes then were.
for _old in (
    *("plume", "plume_bank", "plume_kernel", "plume_model", "plume_reference", "plume_starts"),
    *("homing", "homing_reference", "hover", "hover_kernel", "hover_model", "fixation"),
    *("gym_adapter", "gym_cartpole", "gym_copies", "gym_locomotion", "gym_tasks"),
):
    _folder, _, _file = _old.partition("_")
    _new = f".gym.{_file}" if _folder == "gym" else f".tasks.{_folder}.{_file or 'task'}"
    sys.modules[f"{__name__}.{_old}"] = globals()[_old] = import_module(_new, __name__)
