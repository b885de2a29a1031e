"""The products of a Fisher operator of any model, from a graph once they have become many."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from .graphs import Graphs

_PATIENCE = 32  # products. A solve of fewer would not repay the capture

# A snapshot can't see the activations that autograd keeps, so each operator has its own graphs.
_graphs: WeakKeyDictionary[Any, Graphs] = WeakKeyDictionary()


def product(
    plain: Callable[..., Any],
    fisher: Any,
    tangents: dict[Tensor, Tensor],
    report: Callable[[str | None], None],
) -> Any:
    like = next(iter(tangents))
    if like.is_cpu or like.device.type not in ("cuda", "cpu"):  # the last is a rehearsal
        return plain(fisher, tangents)
    if fisher not in _graphs:
        _graphs[fisher] = Graphs(_PATIENCE)
    tangents = {p: each.clone() for p, each in tangents.items()}  # so that all are laid out alike
    return _graphs[fisher].serve("product", plain, (fisher, tangents), like.device, report)
