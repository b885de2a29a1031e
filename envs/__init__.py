"""Fly tasks and Gymnasium envs, as batched TorchRL envs."""

from .fly import FlyEnv
from .registry import make_env

__all__ = ["FlyEnv", "make_env"]
