"""Each kind of layer at fixed weights, with its derivatives written out.

Activations are [time × env, ...]. A tangent of None stands for zero. A layer with no stage of its
own goes through autograd, in reverse mode for `pull` and in forward mode for `push`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backends.cpu import chain, dense, lstm
from ..backends.cpu.launch import compiled_for
from ..masks.layers import MaskedLinear, mask_of, masked_weight
from .network import AppendLogStd
from .recurrent import CELL_KEY, HIDDEN_KEY, Recurrent, ResettableLSTM, State

ByParameter = dict[Tensor, Tensor]
Tangents = Mapping[Tensor, Tensor]

_LARGEST_CHAINED = 128 * 128  # weights; a larger layer does better in torch, or run sparse
_CHAINED_ACTIVATIONS: dict[Any, int] = {nn.Tanh: chain.TANH, nn.ReLU: chain.RELU}


class Stage(ABC):
    has_parameters = True
    is_written_out = True  # in dense operations alone

    @abstractmethod
    def run(self, inputs: Tensor) -> Tensor:
        """The outputs. Keeps what `push` and `pull` need."""

    @abstractmethod
    def push(self, d_inputs: Tensor | None, tangents: Tangents) -> Tensor | None:
        """The tangent of the outputs."""

    @abstractmethod
    def pull(self, d_outputs: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        """Put the parameters' gradients in `gradients`, and return that of the inputs if asked."""


class RecurrentStage(Stage):
    state: State  # set before `run`, like `keep`
    keep: Tensor
    last_state: State


def stages_for(layers: Iterable[nn.Module], differentiable: bool) -> list[Stage]:
    stages: list[Stage] = []
    chained: list[chain.Layer] = []
    for layer in layers:
        # The exact type matters: a subclass or a hook may compute something else.
        kind = None if layer._forward_hooks or layer._forward_pre_hooks else type(layer)
        if kind in (nn.Linear, MaskedLinear) and (link := _link(layer)):
            chained.append(link)
        elif kind in _CHAINED_ACTIVATIONS and chained and chained[-1].activation == chain.LINEAR:
            chained[-1] = chained[-1]._replace(activation=_CHAINED_ACTIVATIONS[kind])
        else:
            if chained:
                stages.append(ChainStage(chained))
                chained = []
            generic = _AnyRecurrentLayer if isinstance(layer, Recurrent) else _AnyLayer
            stages.append(
                _STAGES[kind](layer) if kind in _STAGES else generic(layer, differentiable)
            )
    return [*stages, ChainStage(chained)] if chained else stages


def _link(layer: Any) -> chain.Layer | None:
    weight, bias = layer.weight, layer.bias
    if not compiled_for(weight) or weight.numel() > _LARGEST_CHAINED:
        return None
    if (
        bias is None
        or mask_of(layer, "bias") is not None
        or getattr(layer, "execution", None) == "sparse"
    ):
        return None
    return chain.Layer(weight, mask_of(layer), bias, chain.LINEAR)


def _through_mask(layer: nn.Module, name: str, values: Tensor) -> Tensor:
    mask = mask_of(layer, name)
    return values if mask is None else torch.where(mask, values, 0.0)


class _Linear(Stage):
    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._bias = None if layer.bias is None else masked_weight(layer, "bias").detach()
        self._rows, self._pattern = 0, None

    @cached_property
    def _weight(self) -> Tensor:
        return masked_weight(self._layer).detach()

    def run(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        if len(inputs) != self._rows and isinstance(self._layer, MaskedLinear):
            self._rows, self._pattern = len(inputs), self._layer.sparse_pattern(len(inputs))
            self.is_written_out = self._pattern is None
            if self._pattern is not None:
                self._values = self._pattern.gather(self._layer.weight.detach())
        if self._pattern is None:
            return F.linear(inputs, self._weight, self._bias)
        return self._pattern.forward(self._values, inputs, self._bias)

    def push(self, d_inputs: Tensor | None, tangents: Tangents) -> Tensor:
        layer, pattern = self._layer, self._pattern
        d_bias = None if self._bias is None else _through_mask(layer, "bias", tangents[layer.bias])
        if pattern is None:
            d_weight = _through_mask(layer, "weight", tangents[layer.weight])
            moved = F.linear(self._inputs, d_weight, d_bias)
            return moved if d_inputs is None else moved.addmm_(d_inputs, self._weight.T)
        moved = pattern.forward(pattern.gather(tangents[layer.weight]), self._inputs, d_bias)
        return moved if d_inputs is None else moved.add_(pattern.forward(self._values, d_inputs))

    def pull(self, d_outputs: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        layer, pattern = self._layer, self._pattern
        if self._bias is not None:
            gradients[layer.bias] = _through_mask(layer, "bias", d_outputs.sum(0))
        if pattern is None:
            gradients[layer.weight] = _through_mask(layer, "weight", d_outputs.T @ self._inputs)
            return d_outputs @ self._weight if to_inputs else None
        gradients[layer.weight] = pattern.scatter(pattern.backward_values(d_outputs, self._inputs))
        return pattern.backward_input(self._values, d_outputs) if to_inputs else None


class ChainStage(Stage):
    """Small linear layers in a row, each with its activation, compiled."""

    def __init__(self, layers: list[chain.Layer]) -> None:
        self.chain = chain.FixedChain(layers)

    def run(self, inputs: Tensor) -> Tensor:
        return self.chain.run(inputs)

    def push(self, d_inputs: Tensor | None, tangents: Tangents) -> Tensor:
        return self.chain.push(d_inputs, [tangents[p] for p in self.chain.parameters])

    def pull(self, d_outputs: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        d_inputs, found = self.chain.pull(d_outputs, to_inputs)
        gradients.update(zip(self.chain.parameters, found, strict=True))
        return d_inputs


class _Activation(Stage):
    """An elementwise function. Its Jacobian is diagonal, so `push` and `pull` are the same."""

    has_parameters = False

    def __init__(self, layer: nn.Tanh | nn.ReLU) -> None:
        self._is_tanh = isinstance(layer, nn.Tanh)

    def run(self, inputs: Tensor) -> Tensor:
        self._outputs = dense.tanh(inputs) if self._is_tanh else inputs.relu()
        return self._outputs

    def push(self, d_inputs: Tensor | None, tangents: Tangents) -> Tensor | None:
        return None if d_inputs is None else self.pull(d_inputs, {}, True)

    def pull(self, d_outputs: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor:
        if self._is_tanh:
            return torch.ops.aten.tanh_backward.default(d_outputs, self._outputs)
        return torch.ops.aten.threshold_backward.default(d_outputs, self._outputs, 0)


class LogStdStage(Stage):
    def __init__(self, layer: AppendLogStd) -> None:
        self.log_std = layer.log_std

    def run(self, inputs: Tensor) -> Tensor:
        return _beside(inputs, self.log_std.detach())

    def push(self, d_inputs: Tensor | None, tangents: Tangents) -> Tensor:
        assert d_inputs is not None, "the means come from a layer with parameters"
        return _beside(d_inputs, tangents[self.log_std])

    def pull(self, d_outputs: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor:
        d_means, d_log_std = d_outputs.chunk(2, -1)
        gradients[self.log_std] = d_log_std.sum(0)
        return d_means


def _beside(matrix: Tensor, row: Tensor) -> Tensor:
    return torch.cat([matrix, row.expand_as(matrix)], -1)


class LSTMStage(RecurrentStage):
    def __init__(self, layer: ResettableLSTM) -> None:
        self._layer = layer
        self._names = [layer.parameter_names(depth) for depth in range(layer.num_layers)]
        self._layers = [
            lstm.FixedLayer(*(masked_weight(layer, name).detach() for name in names))
            for names in self._names
        ]

    def run(self, inputs: Tensor) -> Tensor:
        x = inputs.unflatten(0, self.keep.shape)
        for depth, layer in enumerate(self._layers):
            hidden, cell = self.state[HIDDEN_KEY][:, depth], self.state[CELL_KEY][:, depth]
            x = layer.run(x, hidden, cell, self.keep)
        self.last_state = self.state_after(-1, slice(None))
        return x.flatten(0, 1)

    def state_after(self, time: Tensor | int, env: Tensor | slice) -> State:
        """The state that those steps left behind."""
        traces = [layer.trace for layer in self._layers]
        return {
            HIDDEN_KEY: torch.stack([trace.hidden[1:][time, env] for trace in traces], 1),
            CELL_KEY: torch.stack([trace.cell[1:][time, env] for trace in traces], 1),
        }

    def push(self, d_inputs: Tensor | None, tangents: Tangents) -> Tensor:
        moved = None if d_inputs is None else d_inputs.unflatten(0, self.keep.shape)
        zero, owner = torch.zeros_like(self.state[CELL_KEY][:, 0]), self._layer
        for layer, names in zip(self._layers, self._names, strict=True):
            d_weights = [_through_mask(owner, n, tangents[getattr(owner, n)]) for n in names]
            moved, _ = layer.push(moved, zero, zero, d_weights)
        assert moved is not None
        return moved.flatten(0, 1)

    def pull(self, d_outputs: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        flowing = d_outputs.unflatten(0, self.keep.shape)
        zero, owner = torch.zeros_like(self.state[CELL_KEY][:, 0]), self._layer
        for depth in reversed(range(len(self._layers))):
            assert flowing is not None
            flowing, _, _, found = self._layers[depth].pull(flowing, zero, to_inputs or depth > 0)
            for name, gradient in zip(self._names[depth], found, strict=True):
                gradients[getattr(owner, name)] = _through_mask(owner, name, gradient)
        return None if flowing is None else flowing.flatten(0, 1)


class _AnyLayer(Stage):
    is_written_out = False

    def __init__(self, layer: nn.Module, differentiable: bool) -> None:
        self._layer, self._differentiable = layer, differentiable
        self._parameters = {name: p for name, p in layer.named_parameters() if p.requires_grad}
        self.has_parameters = bool(self._parameters)

    def _call(self, function: Any, inputs: Tensor) -> Tensor:
        return function(inputs)

    def run(self, inputs: Tensor) -> Tensor:
        if not self._differentiable:
            return self._call(self._layer, inputs)
        with torch.enable_grad():
            self._inputs = inputs.detach().requires_grad_()
            self._outputs = self._call(self._layer, self._inputs)
        return self._outputs.detach()

    def push(self, d_inputs: Tensor | None, tangents: Tangents) -> Tensor | None:
        if d_inputs is None and not self.has_parameters:
            return None

        def call(weights: dict[str, Tensor], inputs: Tensor) -> Tensor:
            return self._call(
                lambda *args: torch.func.functional_call(self._layer, weights, args), inputs
            )

        inputs = self._inputs.detach()
        at = {name: p.detach() for name, p in self._parameters.items()}, inputs
        d_weights = {name: tangents[p] for name, p in self._parameters.items()}
        along = d_weights, torch.zeros_like(inputs) if d_inputs is None else d_inputs
        return torch.func.jvp(call, at, along)[1]

    def pull(self, d_outputs: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        sources = [*self._parameters.values(), *([self._inputs] if to_inputs else [])]
        found = torch.autograd.grad(
            self._outputs, sources, d_outputs, retain_graph=True, materialize_grads=True
        )
        gradients.update(zip(self._parameters.values(), found, strict=False))
        return found[-1] if to_inputs else None


class _AnyRecurrentLayer(_AnyLayer, RecurrentStage):
    def _call(self, function: Any, inputs: Tensor) -> Tensor:
        outputs, last = function(inputs.unflatten(0, self.keep.shape), self.state, self.keep)
        self.last_state = {key: value.detach() for key, value in last.items()}
        return outputs.flatten(0, 1)


_STAGES: dict[Any, Any] = {
    nn.Linear: _Linear,
    MaskedLinear: _Linear,
    nn.Tanh: _Activation,
    nn.ReLU: _Activation,
    AppendLogStd: LogStdStage,
    ResettableLSTM: LSTMStage,
}
