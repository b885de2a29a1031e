"""The arrays and structs on which `descent` trains one optimiser's networks."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from tensordict import TensorDictBase
from torch.optim import Optimizer

from . import descent
from .adam import FlatAdam
from .chain import count_pieces
from .clipped import STATISTICS, Samples
from .descent import KL, NORM, RECORD, Descent, Learner
from .launch import team
from .layout import Layout
from .learner import FlatNetwork
from .native import Structs, address


class Workspace:
    """An update calls `start`, sets the `samples`, runs its epochs and calls `store`."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._layouts, self.networks = layouts, list(map(FlatNetwork, layouts))
        self.parameters = [p for network in self.networks for p in network.parameters]
        self._adam, count, start = FlatAdam(self.parameters), len(layouts), 0
        self.samples, learners = Structs(Samples, {}), Structs(Learner, *[{}] * count)
        for index, network in enumerate(self.networks):
            start = network.join(partial(learners.set, index), start, self._adam.arrays)
        fields = {"learners": learners, "networks": count, "samples": self.samples}
        self._descent, self._size = Structs(Descent, fields | self._adam.arrays), start
        self._in_python = [network for network in self.networks if network.needs_python]

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> Self:
        """It is kept for as long as the layouts are."""
        kept = layouts[0].made(_no_workspace)
        if not kept or kept[0]._layouts != layouts:
            kept[:] = [cls(layouts)]
        return kept[0]

    def start(
        self, adam: Optimizer, models: list[Any], rollout: TensorDictBase, max_norm: float | None
    ) -> None:
        limit = math.inf if max_norm is None else float(max_norm)
        self._descent.set(**self._adam.load(adam), max_norm=limit)
        for network, model in zip(self.networks, models, strict=True):
            network.read(model, rollout)
        self.steps, self._records = 0, []

    def run_epoch(self, order: np.ndarray, ends: list[int], max_kl: float | None = None) -> bool:
        """False if a minibatch, other than the update's first, has stopped it by its KL."""
        limit, records = math.inf if max_kl is None else max_kl, np.zeros((len(ends), RECORD))
        if not self.steps:
            self._form_team([ends[0], ends[-1] - [0, *ends][-2]])
        if self._in_python:
            taken = self._step_by_step(order, ends, limit, records)
        else:
            bounds = np.array(ends, np.int64)
            minibatches = address(order, np.int64), address(bounds, np.int64), len(ends)
            so_far = self.steps, self._adam.steps + self.steps
            given = *minibatches, *so_far, limit, address(records, np.float64)
            taken = descent.run_epoch(self._descent.address, *given)
        self.steps += taken
        self._records.append(records[: taken + 1])
        return taken == len(ends)

    def store(self) -> None:
        self._adam.store(self.steps)

    def means(self) -> dict[str, float]:
        """Of each minibatch's statistics, and of the gradient's norm in each step taken."""
        records = np.concatenate(self._records)
        sums = np.add.reduce(records).tolist()
        means = {name: total / len(records) for name, total in zip(STATISTICS, sums, strict=False)}
        return means | {"grad_norm": sums[NORM] / self.steps}

    def _form_team(self, sizes: list[int]) -> None:
        parts, threads = team(3 * sizes[0] * self._size)
        parts = min(parts, len(self.networks) * count_pieces(sizes[0]))
        self._descent.set(parts=parts, threads=threads)
        for network in self.networks:
            network.make_room(parts, sizes)

    def _step_by_step(self, order: np.ndarray, ends: list[int], max_kl: float, records: Any) -> int:
        """As `descent.run_epoch`, where a part of a network has no routine."""
        for taken, (start, end) in enumerate(pairwise([0, *ends])):
            frames, record = order[start:end], address(records[taken], np.float64)
            pending = [network.before_step(frames) for network in self._in_python]
            given = self._descent.address, address(frames, np.int64), len(frames)
            descent.find_gradients(*given, record)
            if self.steps + taken and records[taken, KL] > max_kl:
                return taken
            for finish in reversed(pending):
                finish()
            number = self._adam.steps + self.steps + taken + 1
            descent.take_step(self._descent.address, len(frames), number, record)
        return len(ends)


def _no_workspace(_: Layout) -> list[Any]:
    return []
