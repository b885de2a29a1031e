"""The outputs of a small feed-forward network where no gradient is wanted, as for advantages."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...masks.sparse_autograd import is_traced
from ...networks.network import Network
from ..check import Declined, FastPath, randomised
from ..guards import require_plain_torch
from .flat import as_array, evaluator, layout_of
from .launch import compiled_for

_FEWEST_ROWS = 512  # below this, packing the weights costs more than the kernel saves


class ChainOutputs(FastPath):
    mirrors = ("masks.layers", "networks.network", "networks.normalizer")

    def __init__(self, network: Network, x: Tensor, *_: Any) -> None:
        if torch.is_grad_enabled() or is_traced(x) or not compiled_for(x) or len(x) < _FEWEST_ROWS:
            raise Declined
        require_plain_torch(x.device)
        layout = layout_of(network)
        if layout is None or layout.memory:
            raise Declined
        self._network, self._layout, self._x, self.device = network, layout, x, x.device
        self.key = layout.key

    def run(self) -> tuple[Tensor, dict[str, Tensor]]:
        return torch.from_numpy(evaluator(self._network, self._layout)(as_array(self._x))), {}

    def sample(self) -> tuple[Any, ...]:
        torch.set_grad_enabled(False)  # the check restores it
        x = 2 * torch.randn(_FEWEST_ROWS + 1, *self._x.shape[1:])
        return randomised(copy.deepcopy(self._network)), x, (1, len(x)), None, None, {}

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        return {"output": result[0]}
