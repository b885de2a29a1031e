"""Sparse layers that follow one another, and the activations between them, as one autograd node.

Between the layers the batch stays feature-major, and each activation is applied in cache.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from ...masks.apply import apply_masks
from ...masks.layers import MaskedLinear, mask_of, masked_weight, stored_weight
from ...masks.sparse_autograd import edge_values, is_last_order, is_traced, sparse_linear
from ...masks.sparse_choice import cached_pattern, is_readable
from ...masks.sparse_linear import SparseLinear
from ...masks.sparse_pattern import Pattern
from ...natural.unfused import Unfused
from ...networks.network import in_turn
from ...seam import using
from ..check import Declined, FastPath
from ..guards import alteration, require_plain_torch
from .launch import compiled_for
from .sparse import CompiledMatrix, empty, tiles
from .sparse_kernels import IDENTITY, RELU, TANH

_ACTIVATIONS = {nn.ReLU: RELU, nn.Tanh: TANH}
_PLAIN = {IDENTITY: lambda x: x, RELU: torch.relu, TANH: torch.tanh}
_NARROW = 32  # inputs or outputs; up to this, turning the batch costs more than a dense layer saves


class _Link(NamedTuple):
    before: int  # the activation that gives its inputs
    pattern: Pattern


class SparseChain(FastPath):
    """Serves the first sparse layer, with the sparse or narrow ones on either side of it."""

    mirrors = ("masks.layers", "masks.sparse_linear", "networks.network")
    key, device = None, torch.device("cpu")

    def __init__(self, layers: Sequence[nn.Module], x: Tensor) -> None:
        if is_traced(x) or not compiled_for(x) or not (x.ndim and x.numel()):
            raise Declined
        self._layers, self._x = list(_unnested(layers)), x
        # Other layers, such as convolutions, may take more axes for each row.
        is_linear = self._layers and isinstance(self._layers[0], nn.Linear)
        rows = x.numel() // x.shape[-1] if is_linear else x.shape[0]
        patterns: list[Any] = [_sparse_pattern(layer, rows) for layer in self._layers]
        # A Fisher product differentiates twice, for which the layers would have to run again.
        if not any(patterns) or Unfused in map(type, _get_current_function_mode_stack()):
            raise Declined
        require_plain_torch(x.device)
        start = next(place for place, pattern in enumerate(patterns) if pattern)
        patterns = [p or _narrow_pattern(m) for p, m in zip(patterns, self._layers, strict=True)]
        while (place := self._neighbour(patterns, start, -1)) is not None:
            start = place
        self._links = {start: _Link(IDENTITY, patterns[start])}
        while (place := self._neighbour(patterns, max(self._links), 1)) is not None:
            before = _ACTIVATIONS.get(type(self._layers[place - 1]), IDENTITY)
            self._links[place] = _Link(before, patterns[place])
        if not start and x.shape[-1] != self._links[0].pattern.in_features:
            raise Declined

    def _neighbour(self, patterns: list[Any], place: int, step: int) -> int | None:
        """The place of the next layer that way, if it can join the chain."""
        other, places = place + step, range(len(patterns))
        if other in places and not alteration(self._layers[other], _ACTIVATIONS):
            other += step
        if other not in places or patterns[other] is None:
            return None
        first, second = (patterns[each] for each in sorted((place, other)))
        return other if first.out_features == second.in_features else None

    def run(self) -> Tensor:
        start, stop = min(self._links), max(self._links) + 1
        with using():
            if start:  # only then is it known what the chain is given
                return in_turn(self._layers[start:], in_turn(self._layers[:start], self._x))
            x, rest = self._chained(self._x), self._layers[stop:]
            return in_turn(rest, x) if rest else x

    def _chained(self, x: Tensor) -> Tensor:
        tensors: list[Any] = [x if x.ndim == 2 else x.reshape(-1, x.shape[-1])]
        for place, link in self._links.items():
            layer = self._layers[place]
            values, bias = edge_values(link.pattern, _weights(layer)), masked_weight(layer, "bias")
            # A copy, so that an optimiser may step before the backward pass, as with a dense layer.
            tensors += values, None if bias is None else bias.clone()
        out = _Chain.apply(list(self._links.values()), *tensors)
        return out if x.ndim == 2 else out.view(*x.shape[:-1], -1)

    def sample(self) -> tuple[Any, ...]:
        inputs, outputs = (torch.rand(40, 50, device="cpu") < 0.2).nonzero().T
        like: Any = {"device": "cpu", "dtype": torch.float32}
        last = SparseLinear(40, 50, inputs=inputs, outputs=outputs, bias=False).float()
        layers: Any = nn.Sequential(
            nn.Linear(5, 35, **like), nn.Tanh(), nn.Linear(35, 40, **like), nn.ReLU(), last
        )
        apply_masks(
            layers, {f"{n}.weight": torch.rand_like(layers[n].weight) < 0.5 for n in (0, 2)}
        )
        return layers, torch.randn(70, 5, requires_grad=True, **like)

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        leaves = {"input": args[1], **dict(args[0].named_parameters())}
        slopes = torch.autograd.grad(result, list(leaves.values()), torch.randn_like(result))
        return {f"gradient of {n}": s for n, s in zip(leaves, slopes, strict=True)} | {
            "output": result
        }


def _unnested(layers: Iterable[Any]) -> Iterator[nn.Module]:
    for layer in layers:
        is_plain_list = type(layer) is nn.Sequential and not alteration(layer, (nn.Sequential,))
        yield from _unnested(layer) if is_plain_list else (layer,)


def _weights(layer: Any) -> Tensor:
    return layer.values if type(layer) is SparseLinear else stored_weight(layer)


def _sparse_pattern(layer: Any, rows: int) -> Pattern | None:
    """What the layer would run on by itself."""
    if type(layer) is MaskedLinear:
        return _usable(layer, layer.sparse_pattern(rows))
    is_listed = type(layer) is SparseLinear and is_readable(layer.edges)
    return _usable(layer, layer.pattern) if is_listed else None


def _narrow_pattern(layer: nn.Module) -> Pattern | None:
    if type(layer) is not MaskedLinear or layer.execution != "auto":
        return None
    if (mask := mask_of(layer)) is None or min(mask.shape) > _NARROW or not is_readable(mask):
        return None
    return _usable(layer, cached_pattern(layer, mask, Pattern.from_mask))


def _usable(layer: nn.Module, pattern: Pattern | None) -> Pattern | None:
    """None for a layer that has to be called, if only to raise an error."""
    if pattern is None or alteration(layer, (MaskedLinear, SparseLinear)):
        return None
    weights, bias = _weights(layer), stored_weight(layer, "bias")
    fits = compiled_for(weights) and weights.shape in (pattern.shape, (pattern.edges,))
    fits_bias = bias is None or (compiled_for(bias) and bias.shape == pattern.shape[:1])
    return pattern if fits and fits_bias and pattern.inputs.is_cpu else None


class _Chain(torch.autograd.Function):
    """Its tensors are the input, and then each link's values and bias."""

    @staticmethod
    def forward(ctx: Any, links: list[_Link], *tensors: Any) -> Tensor:
        flow, rows, last = [tensors[0]], tensors[0].shape[0], len(links) - 1
        for n, (_, pattern) in enumerate(links):
            size, after = pattern.out_features, IDENTITY if n == last else links[n + 1].before
            flow.append(empty(rows, size) if n == last else tiles(rows, size))
            values, bias = tensors[2 * n + 1 : 2 * n + 3]
            pattern.matrix(CompiledMatrix).forward(rows, values, flow[n], bias, flow[-1], after)
        ctx.links = links
        ctx.save_for_backward(*tensors, *flow[:-1])
        return flow[-1]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        (grad,), saved, needed = cotangents, ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, flow, rows = saved[: len(needed)], saved[len(needed) :], grad.shape[0]
        if not is_last_order(grad):
            return None, *_by_autograd(ctx.links, tensors, needed, grad)
        found: list[Any] = []
        for n, (before, pattern) in reversed(list(enumerate(ctx.links))):
            size, matrix = pattern.in_features, pattern.matrix(CompiledMatrix, transposed=True)
            out = tiles(rows, size) if n else empty(rows, size) if needed[0] else None
            found[:0] = matrix.backward(rows, tensors[2 * n + 1], grad, flow[n], out, before)
            grad = out
        return None, *(
            g if wanted else None for g, wanted in zip([grad, *found], needed, strict=True)
        )


def _by_autograd(links: list[_Link], tensors: Any, needed: Any, grad: Tensor) -> list[Any]:
    """Runs the layers again one by one, for gradients that can be differentiated or mapped."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, as one of the tensors may have been computed from another.
        x, *rest = tensors = [None if t is None else t.view_as(t) for t in tensors]
        for (before, pattern), values, bias in zip(links, rest[::2], rest[1::2], strict=True):
            x = sparse_linear(pattern, values, _PLAIN[before](x), bias)
    leaves = list(compress(tensors, needed))
    found = iter(torch.autograd.grad(x, leaves, grad, create_graph=is_recorded))
    return [next(found) if wanted else None for wanted in needed]
