"""A small feed-forward network or critic where no gradient is wanted, and tanh in any network."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...masks.sparse_autograd import is_traced
from ...networks.modules import Critic
from ...networks.network import Network
from ..check import Declined, FastPath, random_steps, randomised
from ..guards import alteration, require_plain_torch
from ..snapshot import remembered
from ..symbolic import Unreadable
from .dense import write_tanh
from .flat import as_array, evaluator, input_rows
from .launch import compiled_for
from .layout import layout_of, network_layout

_FEWEST_ROWS = 512  # below this, packing the weights costs more than the kernel saves
_FEWEST_VALUES = 2**15


class ChainOutputs(FastPath):
    mirrors = ("masks.layers", "networks.network", "networks.normalizer")

    def __init__(self, network: Network, x: Tensor, *_: Any) -> None:
        if torch.is_grad_enabled() or is_traced(x) or not compiled_for(x) or len(x) < _FEWEST_ROWS:
            raise Declined
        require_plain_torch(x.device)
        try:
            layout = remembered(network, network_layout)
        except Unreadable:
            raise Declined from None  # the update says why
        if layout.memory:
            raise Declined
        self._network, self._layout, self._x, self.device = network, layout, x, x.device
        self.key = layout.key

    def run(self) -> tuple[Tensor, dict[str, Tensor]]:
        return torch.from_numpy(evaluator(self._layout)(as_array(self._x.flatten(1)))), {}

    def sample(self) -> tuple[Any, ...]:
        torch.set_grad_enabled(False)  # the check restores it
        x = 2 * torch.randn(_FEWEST_ROWS + 1, *self._x.shape[1:])
        return randomised(copy.deepcopy(self._network)), x, (1, len(x)), None, None, {}

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        return {"output": result[0]}


class ChainValues(FastPath):
    """For a user's critic. A built-in one has `ChainOutputs` inside it."""

    mirrors = ("masks.layers", "networks.adapter", "networks.normalizer")
    device = torch.device("cpu")

    def __init__(self, critic: Any, steps: Any) -> None:
        if torch.is_grad_enabled() or isinstance(critic, Critic) or steps.numel() < _FEWEST_ROWS:
            raise Declined
        require_plain_torch(self.device)
        try:
            self._layout = layout_of(critic, "critic", steps)
        except Declined:
            raise Declined from None  # the update says why
        self._critic, self._steps, self.key = critic, steps, self._layout.key

    def run(self) -> Tensor:
        values = evaluator(self._layout)(input_rows(self._critic, self._layout, self._steps))
        return torch.from_numpy(values).reshape(*self._steps.shape, 1)

    def sample(self) -> tuple[Any, ...]:
        torch.set_grad_enabled(False)  # the check restores it
        critic = randomised(copy.deepcopy(self._critic))
        return critic, random_steps(_FEWEST_ROWS // 2 + 1, 2, critic, like=self._steps)

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        return {"value": result}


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
        write_tanh(as_array(x).ravel(), (y := x.new_empty(x.shape)).numpy().ravel())
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(*cotangents, *ctx.saved_tensors)
