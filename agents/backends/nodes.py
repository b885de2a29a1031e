"""Layers whose derivatives are written out, each as one node of autograd's graph.

So any loss, penalty, gradient hook or optimiser works above them.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..masks.sparse_autograd import is_plain, is_traced
from ..natural.unfused import AT_MINIMUM
from ..networks.recurrent import lstm_layer
from .check import Declined, FastPath, twin
from .cpu.chain import FixedChain
from .cpu.launch import compiled_for
from .cpu.links import Link, linked, run_plainly
from .guards import require_plain_torch
from .lstm import FixedLSTM

_FEWEST_ROWS = 128  # below this, packing the weights costs more than the kernel saves
_ROWS_AT_ONCE = 1024


class JoinedLayers(FastPath):
    """Joins each run of small linear layers and their activations. Other layers are called."""

    mirrors = ("masks.layers",)

    def __init__(self, layers: nn.ModuleList, x: Tensor) -> None:
        if is_traced(x) or not compiled_for(x) or len(x) < _FEWEST_ROWS:
            raise Declined
        require_plain_torch(x.device)
        self._parts, self.device = linked(layers), x.device
        self._runs = [part for part in self._parts if isinstance(part, list)]
        if not self._runs:
            raise Declined
        self.key = tuple((link.weight.shape, link.activation) for run in self._runs for link in run)

    def run(self) -> list[Callable[..., Any]]:
        return [partial(_through, p) if isinstance(p, list) else p for p in self._parts]

    def sample(self) -> tuple[Any, ...]:
        # Between two runs stands a layer of the right sizes, which is too plain to be joined.
        layers, width = nn.ModuleList(), self._runs[0][0].weight.shape[1]
        x = torch.randn(_FEWEST_ROWS + 3, width, requires_grad=True)
        for run in self._runs:
            layers.append(nn.Linear(width, run[0].weight.shape[1], bias=False))
            layers.extend(twin(nn.ModuleList(m for link in run for m in link.modules)))
            width = len(run[-1].weight)
        return layers.requires_grad_(), x

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        layers, x = args
        return _derivatives(partial(_in_turn, result, x), [x, *layers.parameters()])


class WrittenOutLSTM(FastPath):
    """A whole sequence in one node: compiled for float32 on the CPU, and torch elsewhere."""

    mirrors = ("networks.recurrent",)

    def __init__(self, *args: Tensor) -> None:
        x = args[0]
        if len(x) < 2 or any(map(is_traced, args)) or {t.dtype for t in args} != {x.dtype}:
            raise Declined
        if x.dtype not in (torch.float32, torch.float64) or args[3].requires_grad:
            raise Declined
        require_plain_torch(x.device)
        self._args, self.device = args, x.device
        self.key = x.dtype, x.device, args[4].shape

    def run(self) -> tuple[Tensor, ...]:
        return _Node.apply(_LSTMLayer(), *self._args)  # pyright: ignore[reportReturnType]

    def sample(self) -> tuple[Any, ...]:
        x, h, _, _, *weights = self._args
        sizes = [(4, 7, x.shape[-1]), *[(7, h.shape[-1])] * 2, *(w.shape for w in weights)]
        x, h, c, *weights = (x.new_empty(size).normal_(0, size[-1] ** -0.5) for size in sizes)
        keep = x.new_empty(4, 7).bernoulli_(0.7)
        return x.requires_grad_(), *(
            t.requires_grad_(t is not keep) for t in (h, c, keep, *weights)
        )

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        hidden, cell, cells = result
        inputs = [tensor for tensor in args if tensor.requires_grad]
        return _derivatives(lambda: torch.cat([hidden, cell[None]]), inputs) | {"cell": cells}


def _in_turn(layers: Iterable[Callable[..., Any]], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _derivatives(function: Callable[[], Tensor], inputs: list[Tensor]) -> dict[str, Tensor]:
    """The output, Jᵀ u and J v. The last is the derivative of Jᵀ u by u."""
    output = function()
    u = torch.randn_like(output).requires_grad_()
    gradients = torch.autograd.grad(output, inputs, u, create_graph=True)
    (tangent,) = torch.autograd.grad(gradients, u, list(map(torch.randn_like, inputs)))
    named = {f"gradient {index}": gradient for index, gradient in enumerate(gradients)}
    return {"output": output, **named, "tangent": tangent}


def _through(links: list[Link], x: Tensor) -> Tensor:
    if x.ndim != 2 or not compiled_for(x) or is_traced(x):  # a layer before it may give anything
        return _in_turn((module for link in links for module in link.modules), x)
    if not torch.is_grad_enabled():  # nothing is kept, so a part at a time stays in the cache
        return torch.cat(list(map(FixedChain(links).run, x.detach().split(_ROWS_AT_ONCE))))
    weights = [tensor for link in links for tensor in (link.weight, link.bias)]
    return _Node.apply(_Chain(links), x, *weights)[0]  # pyright: ignore[reportOptionalSubscript]


class _Chain:
    outputs = 1  # that have a derivative

    def __init__(self, links: list[Link]) -> None:
        self._chain, self.plain = FixedChain(links), partial(run_plainly, links)

    def run(self, x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        return (self._chain.run(x),)

    def vjp(self, to_inputs: bool, d: Tensor) -> tuple[Any, ...]:
        dx, gradients = self._chain.vjp(d, to_inputs)
        return dx, *gradients

    def jvp(self, dx: Tensor | None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return (self._chain.jvp(dx, tangents),)


class _LSTMLayer:
    outputs, plain = 2, staticmethod(lstm_layer.__wrapped__)  # pyright: ignore[reportFunctionMemberAccess]

    def run(self, x: Tensor, h: Tensor, c: Tensor, keep: Tensor, *weights: Tensor) -> Any:
        self._layer = FixedLSTM(*weights)
        hidden, cells = self._layer.run(x, h, c, keep), self._layer.trace.cell
        # `detach` makes them tensors of their own, which a hook may then change in place.
        return hidden.detach(), cells[-1].clone(), cells[1:].detach()

    def vjp(self, to_inputs: bool, d_hidden: Tensor, dc: Tensor) -> tuple[Any, ...]:
        dx, dh, dc, d_weights = self._layer.vjp(d_hidden, dc, to_inputs)
        return dx, dh, dc, None, *d_weights

    def jvp(self, dx: Tensor | None, dh: Tensor, dc: Tensor, _: Any, *d_weights: Tensor) -> Any:
        return self._layer.jvp(dx, dh, dc, d_weights)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, *inputs: Tensor) -> Any:
        ctx.layer, ctx.at_minimum = layer, AT_MINIMUM.get()
        ctx.save_for_backward(*inputs)
        outputs = layer.run(*(tensor.detach() for tensor in inputs))
        ctx.mark_non_differentiable(*outputs[layer.outputs :])
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        layer, needed, is_recorded = ctx.layer, ctx.needs_input_grad[1:], torch.is_grad_enabled()
        cotangents = cotangents[: layer.outputs]
        if all(map(is_plain, cotangents)):
            if not is_recorded:
                return None, *layer.vjp(needed[0], *(d.detach() for d in cotangents))
            if ctx.at_minimum:
                return None, *_Transpose.apply(layer, needed[0], *cotangents)  # pyright: ignore[reportOptionalIterable]
        # A gradient penalty needs the layer's own second derivative, which the plain code has.
        with torch.enable_grad():
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            outputs = layer.plain(*inputs)[: layer.outputs]
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=is_recorded))
        return None, *(next(found) if need else None for need in needed)


class _Transpose(torch.autograd.Function):
    """u ↦ Jᵀ u, whose own backward pass is v ↦ J v. It leaves out a term proportional to u."""

    @staticmethod
    def forward(ctx: Any, layer: Any, to_inputs: bool, *cotangents: Tensor) -> Any:
        ctx.layer = layer
        return layer.vjp(to_inputs, *(d.detach() for d in cotangents))

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        return None, None, *ctx.layer.jvp(*(None if t is None else t.detach() for t in tangents))
