"""Picks the quickest way to collect within one process."""

from typing import Any

from torchrl.envs import EnvBase

from .base import Rollouts
from .fast import FastRollouts
from .stock import StockRollouts


def local_rollouts(env: EnvBase, policy: Any, steps: int) -> Rollouts:
    return (FastRollouts if FastRollouts.serves(env, policy) else StockRollouts)(env, policy, steps)
