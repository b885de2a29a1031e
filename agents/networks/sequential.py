"""A container that gives a user's own sparse layers the speed that a built-in network's have."""

import inspect
from typing import Any

from torch import nn

from ..seam import stage
from .network import in_turn

_in_turn = stage("layers")(inspect.unwrap(in_turn))  # which is served outside an agent too


class SparseSequential(nn.Sequential):
    """An `nn.Sequential` that runs sparse layers, and the tanh or ReLU between them, as one.

    A layer with a hook is called as usual, and so is any other kind of layer.
    """

    def forward(self, input: Any) -> Any:
        return _in_turn(self, input)
