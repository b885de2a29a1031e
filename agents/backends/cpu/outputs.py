"""A small feed-forward network where no gradient is wanted, and tanh in any network."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...masks.sparse_autograd import is_traced
from ...networks.network import Network
from ..check import Declined, FastPath, randomised
from ..guards import alteration, require_plain_torch
from .dense import fast_tanh
from .flat import as_array, evaluator, layout_of
from .launch import compiled_for, kernel

_FEWEST_ROWS = 512  # below this, packing the weights costs more than the kernel saves
_FEWEST_VALUES = 2**15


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


class CompiledTanh(FastPath):
    """Torch's own takes as long as a wide sparse layer does."""

    mirrors, key, device = ("masks.layers",), None, torch.device("cpu")

    def __init__(self, layer: nn.Module, x: Tensor) -> None:
        is_tanh = not alteration(layer, (nn.Tanh,))
        if not is_tanh or is_traced(x) or not compiled_for(x) or x.numel() < _FEWEST_VALUES:
            raise Declined
        require_plain_torch(x.device)
        self._x = x

    def run(self) -> Any:
        return _Tanh.apply(self._x)

    def sample(self) -> tuple[Any, ...]:
        return nn.Tanh(), torch.linspace(-10, 10, _FEWEST_VALUES, requires_grad=True)

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        return {"output": result, "gradient": torch.autograd.grad(result.sum(), args[1])[0]}


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _tanh(as_array(x).ravel(), (y := x.new_empty(x.shape)).numpy().ravel())
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(*cotangents, *ctx.saved_tensors)


@kernel
def _tanh(values: Any, out: Any) -> None:
    for index in range(len(values)):
        out[index] = fast_tanh(values[index])
