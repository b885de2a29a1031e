"""The Fisher product of a built-in actor as Jᵀ M J v, with no autograd.

J is the Jacobian of the network's outputs by its parameters, and M is the closed-form Fisher of
those outputs. Each layer runs once, and keeps what its J v and Jᵀ u need. Activations are
[time × env, feature], and a tangent of None stands for zero.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from ..masks.layers import MaskedLinear, masked_weight, masked_weights, stored_weight
from ..natural.fisher import Fisher, unflatten
from ..networks.cells import UnitwiseCell
from ..networks.modules import Actor
from ..networks.network import AppendLogStd
from ..networks.recurrent import State
from .cell import FixedCell
from .check import Declined, FastPath, described, random_steps, randomised
from .cpu.launch import compiled_for
from .cpu.layout import LARGEST
from .cpu.products import Products
from .cuda.recording import recorder
from .cuda.replay import recorded
from .guards import require_built_in, require_plain_torch, require_unwatched
from .mirrored import NETWORKS
from .rule import rule_of

ByParameter = dict[Tensor, Tensor]


class WrittenOutFisher(FastPath):
    mirrors = (*NETWORKS, "natural.fisher", "natural.divergence")

    def __init__(self, actor: Any, steps: TensorDictBase, weight: Tensor, damping: float) -> None:
        require_built_in(actor, "actor")
        layers, self.device = actor.network.layers, weight.device
        require_plain_torch(self.device)
        require_unwatched([p for layer in layers for p in layer.parameters()])
        if any(type(m) is MaskedLinear and m.sparse_pattern(steps.numel()) for m in layers):
            raise Declined  # such a layer is fastest through its own derivatives
        rules = [rule_of(type(layer)) for layer in layers if isinstance(layer, UnitwiseCell)]
        self._args, self.key = (actor, steps, weight, damping), (described(actor), *rules)

    def run(self) -> Fisher:
        return LinearizedFisher(*self._args)

    def sample(self) -> tuple[Any, ...]:
        actor = randomised(copy.deepcopy(self._args[0])).requires_grad_()
        return actor, random_steps(7, 4, actor), actor.network.like.new_empty(7, 4).uniform_(), 0.0

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        weights = dict(args[0].network.named_parameters())
        vector = torch.cat([torch.randn_like(p).flatten() for p in weights.values()])
        if vector.is_cuda:  # there, the products after the first are replayed
            vector = torch.stack([result @ vector, result @ -vector, vector]).sum(0)
        parts = unflatten(weights.values(), result @ vector)
        return {f"product in {name}": parts[weight] for name, weight in weights.items()}


class LinearizedFisher(Fisher):
    @torch.no_grad()
    def __init__(self, actor: Actor, steps: TensorDictBase, weight: Tensor, damping: float) -> None:
        self._parameters, self._damping, self._head = list(actor.parameters()), damping, actor.head
        network, observation = actor.network, actor.network.read(steps)
        state, keep = {key: steps[key][:, 0].to(network.like) for key in network.state_shapes}, None
        mask = steps[actor.head.mask_key] if actor.takes_mask else None
        if state:
            mask = None if mask is None else mask.transpose(0, 1)
            keep = (~steps["is_init"][..., 0].T).to(network.like.dtype)
            observation, weight = observation.transpose(0, 1), weight.T
        x = observation.reshape(-1, *network.observation_shape).to(network.like.dtype)
        x = x if network.normalizer is None else network.normalizer(x)
        self._layers = [_written_out(layer, state, keep) for layer in network.layers]
        for layer in self._layers:
            x = layer.run(x)
        x = actor.head.masked(x, mask)  # the metric is then zero for an invalid choice
        self._outputs, self._share = x, (weight / weight.sum().clamp(min=1)).reshape(-1, 1).to(x)
        # A full mask is skipped, where looking at it does not make a GPU wait.
        self._masks = [m for m in masked_weights(network) if not (m.mask.is_cpu and m.mask.all())]
        self._products = 0
        self._replay: Callable[[Tensor], Tensor] | None = None

    def __matmul__(self, vector: Tensor) -> Tensor:
        vector = vector.detach()
        if not self._outputs.is_cuda or recorder():  # a larger graph will hold this product
            return super().__matmul__(vector)
        unflatten(self._parameters, vector)  # a replay would broadcast a vector of the wrong shape
        self._products += 1
        if self._products == 2:  # the first product warms up, and may be the only one
            self._replay = recorded(super().__matmul__, vector.to(self._outputs.dtype))
        return (self._replay or super().__matmul__)(vector)

    @torch.no_grad()
    def _product(self, tangents: Mapping[Tensor, Tensor]) -> ByParameter:
        tangents = self._masked({p: t if p.requires_grad else t * 0 for p, t in tangents.items()})
        flowing: Any = None
        for layer in self._layers:
            flowing = layer.jvp(flowing, tangents)
        flowing, gradients = self._head.metric(self._outputs, flowing) * self._share, {}
        for layer in reversed(self._layers):
            flowing = layer.vjp(flowing, gradients, to_inputs=layer is not self._layers[0])
        return self._masked(gradients)

    def _masked(self, parts: ByParameter) -> ByParameter:
        return parts | {m.weight: torch.where(m.mask, parts[m.weight], 0.0) for m in self._masks}


def _written_out(layer: Any, state: State, keep: Any) -> Any:
    if isinstance(layer, UnitwiseCell):
        return _Memory(layer, state, keep)
    kinds = {nn.Tanh: _Activation, nn.ReLU: _Activation, AppendLogStd: _LogStd}
    if type(layer) in kinds:
        return kinds[type(layer)](layer)
    weight = stored_weight(layer)
    is_small = compiled_for(weight) and 0 < weight.numel() <= LARGEST and layer.bias is not None
    return _CompiledLinear(layer) if is_small else _Linear(layer)


class _Linear:
    def __init__(self, layer: nn.Linear) -> None:
        self._layer, self._weight = layer, masked_weight(layer).detach()

    def run(self, x: Tensor) -> Tensor:
        self._x = x
        return F.linear(x, self._weight, masked_weight(self._layer, "bias"))

    def jvp(self, dx: Tensor | None, tangents: ByParameter) -> Tensor:
        weight = stored_weight(self._layer)
        moved = F.linear(self._x, tangents[weight], tangents.get(self._layer.bias))
        return moved if dx is None else moved.addmm_(dx, self._weight.T)

    def vjp(self, d: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        gradients[stored_weight(self._layer)], gradients[self._layer.bias] = d.T @ self._x, d.sum(0)
        return d @ self._weight if to_inputs else None


class _CompiledLinear(_Linear):
    def run(self, x: Tensor) -> Tensor:
        self._keys = stored_weight(self._layer), self._layer.bias
        self._products = Products(x, self._weight)
        return self._products.outputs(masked_weight(self._layer, "bias"))

    def jvp(self, dx: Tensor | None, tangents: ByParameter) -> Tensor:
        return self._products.jvp(dx, *map(tangents.__getitem__, self._keys))

    def vjp(self, d: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        *found, dx = self._products.vjp(d, to_inputs)
        gradients.update(zip(self._keys, found, strict=True))
        return dx if to_inputs else None


class _Activation:
    """Its Jacobian is diagonal, so J v and Jᵀ u are the same. They work in place."""

    def __init__(self, layer: nn.Tanh | nn.ReLU) -> None:
        self._is_tanh = isinstance(layer, nn.Tanh)

    def run(self, x: Tensor) -> Tensor:
        self._y = x.tanh() if self._is_tanh else x.relu()
        return self._y

    def jvp(self, dx: Tensor | None, tangents: ByParameter) -> Tensor | None:
        return None if dx is None else self.vjp(dx, {}, True)

    def vjp(self, d: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor:
        if self._is_tanh:
            return torch.ops.aten.tanh_backward.grad_input(d, self._y, grad_input=d)
        return torch.ops.aten.threshold_backward.grad_input(d, self._y, 0, grad_input=d)


class _LogStd:
    def __init__(self, layer: AppendLogStd) -> None:
        self.run, self._log_std = layer.forward, layer.log_std

    def jvp(self, dx: Tensor, tangents: ByParameter) -> Tensor:
        return torch.cat([dx, tangents[self._log_std].expand(len(dx), -1)], -1)

    def vjp(self, d: Tensor, gradients: ByParameter, to_inputs: bool) -> Tensor:
        d_means, d_log_std = d.tensor_split([-len(self._log_std)], -1)
        gradients[self._log_std] = d_log_std.sum(0)
        return d_means


class _Memory:
    def __init__(self, layer: UnitwiseCell, state: State, keep: Tensor) -> None:
        self._state, self._keep = [state[key] for key in layer.state_shapes], keep
        names = list(map(layer.parameter_names, range(layer.num_layers)))
        self._weights = [[stored_weight(layer, name) for name in each] for each in names]
        self._layers = [
            FixedCell(type(layer), [masked_weight(layer, n).detach() for n in each])
            for each in names
        ]

    def run(self, x: Tensor) -> Tensor:
        x = x.unflatten(0, self._keep.shape)
        for depth, layer in enumerate(self._layers):
            x = layer.run(x, self._keep, [each[:, depth] for each in self._state])[0]
        return x.flatten(0, 1)

    def jvp(self, dx: Any, tangents: ByParameter) -> Tensor:
        dx = None if dx is None else dx.unflatten(0, self._keep.shape)
        for layer, weights in zip(self._layers, self._weights, strict=True):
            dx = layer.jvp(dx, (), [tangents[w] for w in weights], parts=1)[0]
        return dx.flatten(0, 1)

    def vjp(self, d: Any, gradients: ByParameter, to_inputs: bool) -> Tensor | None:
        d = d.unflatten(0, self._keep.shape)
        for depth in reversed(range(len(self._layers))):
            d, _, found = self._layers[depth].vjp(d[None], to_inputs or depth > 0)
            gradients.update(zip(self._weights[depth], found, strict=True))
        return None if d is None else d.flatten(0, 1)
