"""What the three tools share: input checks, and the rule that only data outlives a step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Read afresh at every use, because `remove_units` replaces parameters."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def copy_data(tensor: Tensor, name: str) -> Tensor:
    """A private copy. A graph is refused: cutting it quietly would change the objective."""
    if tensor.grad_fn is not None:
        raise ValueError(
            f"{name} carries an autograd graph, which can't outlive an optimiser step. Pass the "
            "data that it was computed from, or detach it if it needs no gradient"
        )
    return tensor.detach().clone()


def check_saved(state: Mapping[str, Any], owner: str, keys: set[str], version: int) -> None:
    if missing := sorted(({"format"} | keys) - state.keys()):
        raise ValueError(f"this is not the state of a {owner}: it lacks {', '.join(missing)}")
    if state["format"] != version:
        raise ValueError(
            f"this {owner} state has format {state['format']!r}, and only {version} can be read"
        )
