"""TorchRL's `MultiSyncCollector`: the envs are shared out among worker processes."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import EnvBase

from .base import Rollouts
from .stock import prepared, version_options


@dataclass
class WorkerEnv:
    """Builds one worker's env, and seeds that process so that its policy has noise of its own."""

    make: Callable[[int], EnvBase]
    policy: Any
    seed: int
    learner: int

    def __call__(self) -> EnvBase:
        if os.getpid() != self.learner:
            torch.manual_seed(self.seed)
        return prepared(self.make(self.seed), self.policy)


class WorkerRollouts(Rollouts):
    """Workers hold a copy of the policy, which gets the learner's weights and masks every rollout.

    TorchRL's weight sync needs fixed shapes. When they change, the workers are started anew, and
    so are their episodes.
    """

    def __init__(
        self, make_env: Callable[[int], EnvBase], policy: Any, frames: int, workers: int
    ) -> None:
        self._make_env, self._policy, self._frames, self._workers = (
            make_env,
            policy,
            frames,
            workers,
        )
        self._collector: Any = None

    def collect(self) -> TensorDictBase:
        weights = self._policy.state_dict()
        if self._collector is None or _shapes(weights) != _shapes(self._copy.state_dict()):
            self._start()
        self._copy.load_state_dict(weights)
        self._collector.update_policy_weights_()
        return next(self._batches).to(next(self._policy.parameters()).device)

    def keep_units(self, kept: Mapping[str, Tensor]) -> None:
        """The new workers start from a zero state of the new size."""

    def close(self) -> None:
        collector, self._collector = self._collector, None
        if collector is not None:
            collector.shutdown()

    def _start(self) -> None:
        self.close()
        self._copy = copy.deepcopy(self._policy)
        seeds = torch.randint(2**31, (self._workers,)).tolist()
        self._collector = MultiSyncCollector(
            [WorkerEnv(self._make_env, self._copy, seed, os.getpid()) for seed in seeds],
            self._copy,
            frames_per_batch=self._frames,
            total_frames=-1,
            cat_results="stack",  # joining along time would leave no `done` at the seams
            **version_options(MultiSyncCollector),
        )
        self._batches = iter(self._collector)


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}
