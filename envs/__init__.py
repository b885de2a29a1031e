"""Fly tasks and Gymnasium envs, as batched TorchRL envs."""

from .fly import FlyEnv
from .gym_tasks import register_tasks
from .registry import make_env

__all__ = ["FlyEnv", "make_env"]

register_tasks()
