"""Picks the quickest way to collect within one process."""

from typing import Any

from torchrl.envs import EnvBase

from .base import Rollouts
from .fast import FastRollouts
from .stock import StockRollouts


def local_rollouts(env: EnvBase, policy: Any, steps: int) -> Rollouts:
    if (obstacle := FastRollouts.obstacle(env, policy)) is None:
        return FastRollouts(env, policy, steps)
    rollouts = StockRollouts(env, policy, steps)
    rollouts.slow_because = obstacle
    return rollouts
