"""The graph of units that can only be removed together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

NO_UNIT = 0
"""The label of a value that belongs to no unit. Units are positive, and obstacles negative."""


def as_label(label: int) -> Tensor:
    return torch.tensor(label, device="cpu")


class DependencyGraph:
    """Couples units to one another, and to obstacles: the reasons why a unit can't be removed."""

    def __init__(self, obstacles: Iterable[str] = ()) -> None:
        self.obstacles = {reason: -1 - place for place, reason in enumerate(obstacles)}
        self.neighbours: dict[int, set[int]] = defaultdict(set)

    def obstacle(self, reason: str) -> Tensor:
        return as_label(self.obstacles.setdefault(reason, -1 - len(self.obstacles)))

    def reason(self, obstacle: int) -> str:
        return list(self.obstacles)[-1 - obstacle]

    def couple(self, first: Tensor, second: Tensor) -> None:
        """Couple two label tensors element by element. They broadcast."""
        first, second = torch.broadcast_tensors(unbroadcast(first), unbroadcast(second))
        labelled = (first != NO_UNIT) & (second != NO_UNIT)
        for a, b in set(zip(first[labelled].tolist(), second[labelled].tolist(), strict=True)):
            for unit, other in ((a, b), (b, a)):
                if unit > 0:
                    self.neighbours[unit].add(other)

    def block(self, labels: Tensor, reason: str) -> None:
        self.couple(labels, self.obstacle(reason))

    def reach(self, units: Iterable[int]) -> Iterator[int]:
        """`units` and all that is coupled to them, nearest first."""
        queue = list(units)
        seen = set(queue)
        for label in queue:
            yield label
            found = self.neighbours[label] - seen
            seen |= found
            queue += sorted(found)

    def broken_in(self, other: "DependencyGraph", removed: set[int]) -> bool:
        """Whether some unit that stays has lost, in `other`, something that it was coupled to."""
        rewired = (u for u, tied in self.neighbours.items() if not tied <= other.neighbours[u])
        staying = set(rewired) - removed
        return not all(self.neighbours[unit] <= set(other.reach([unit])) for unit in staying)


def unbroadcast(labels: Tensor) -> Tensor:
    """`labels` with length 1 along each dimension on which they do not vary."""
    for dim, length in enumerate(labels.shape):
        if length > 1:
            first = labels.narrow(dim, 0, 1)
            if labels.stride(dim) == 0 or bool((labels == first).all()):
                labels = first
    return labels
