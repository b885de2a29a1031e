"""The layers of a connectome actor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..masks.sparse_autograd import indexed_linear, is_traced, sparse_linear
from ..masks.sparse_linear import SparseLinear
from ..networks.blueprint import register_layer
from ..networks.recurrent import HIDDEN_KEY, Recurrent, State

Weights = Literal["free", "dale", "gains"]
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}

_LARGEST_DENSE = 2**17  # entries up to which a dense product is the faster


class Roster(nn.Identity):
    """Names an actor's neurons, in the order in which its layers hold them.

    It is a layer so that it is stored and copied with the rest. It stands first, where no gradient
    has to pass through it. `sizes` counts the neurons of each population.
    """

    def __init__(
        self,
        ids: Sequence[int | str],
        annotations: Mapping[str, Sequence[str]],
        sizes: Sequence[int],
        origin: str,
    ) -> None:
        super().__init__()
        self.ids, self.sizes, self.origin = np.asarray(ids), list(sizes), origin
        self.annotations = {name: np.asarray(text, object) for name, text in annotations.items()}

    def extra_repr(self) -> str:
        return f"{self.sizes} neurons, {self.origin}"


class Synapses(SparseLinear):
    """Weights on an edge list. `values` [edge] sets the first ones, signs included.

    With "free" they are learnt as they are. With "dale" their sizes are learnt and their signs
    kept. With "gains" they are fixed, and each neuron learns one positive gain on all that it
    receives and one on all that it sends. Nothing is clamped after a step, so a TRPO update stays
    the one whose KL was checked.
    """

    signs: Tensor

    def __init__(
        self, senders: int, receivers: int, pre: Any, post: Any, values: Any, mode: Weights
    ) -> None:
        super().__init__(senders, receivers, inputs=pre, outputs=post, values=values)
        self.mode = mode
        if mode == "dale":
            self.register_buffer("signs", self.values.detach().sign())
        elif mode == "gains":
            self.register_buffer("values", self._parameters.pop("values").detach())  # pyright: ignore[reportOptionalMemberAccess]
            self.log_send_gain = nn.Parameter(torch.zeros(senders))
            self.log_receive_gain = nn.Parameter(torch.zeros(receivers))

    def edge_weights(self) -> Tensor:
        """The weight with which each edge acts."""
        if self.mode == "dale":
            return self.signs * self.values.abs()
        if self.mode == "gains":
            received = self.log_receive_gain.index_select(0, self.edges[0])
            sent = self.log_send_gain.index_select(0, self.edges[1])
            return self.values * (received + sent).exp()
        return self.values

    def fixed(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """The layer as a function, for many calls at the same weights."""
        weights, bias, shape = self.edge_weights(), self.bias, (self.out_features, self.in_features)
        assert bias is not None
        if shape[0] * shape[1] <= _LARGEST_DENSE:
            matrix = weights.new_zeros(shape).index_put(tuple(self.edges.long()), weights)
            return lambda x: F.linear(x, matrix, bias)
        if is_traced(like):
            post, pre = self.edges.long()
            return lambda x: indexed_linear(post, pre, shape[0], weights, x) + bias
        pattern = self.pattern
        return lambda x: sparse_linear(pattern, weights, x, bias)

    def forward(self, input: Tensor) -> Tensor:
        return self.fixed(input)(input)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, edges={len(self.values)}, {self.mode}"


class Population(nn.Module):
    """An activation function after which the neurons that are not `alive` are silent."""

    alive: Tensor

    def __init__(self, size: int, activation: str) -> None:
        super().__init__()
        self.activation, self.function = activation, ACTIVATIONS[activation]()
        self.register_buffer("alive", torch.ones(size, dtype=torch.bool))

    def forward(self, drive: Tensor) -> Tensor:
        return self.function(torch.where(self.alive, drive, 0.0))


class Circuit(Recurrent):
    """Rate neurons: h ← h + leak × (f(W h + b + input) − h), `steps` times for each observation.

    The input drives the neurons at the positions `inputs`, and the output is h at `outputs`.
    """

    inputs: Tensor
    outputs: Tensor

    def __init__(
        self,
        synapses: Synapses,
        inputs: Any,
        outputs: Any,
        activation: str,
        steps: int,
        leak: float,
    ) -> None:
        super().__init__()
        self.synapses, self.steps, self.leak = synapses, steps, leak
        self.population = Population(synapses.out_features, activation)
        self.register_buffer("inputs", torch.as_tensor(inputs, dtype=torch.int64))
        self.register_buffer("outputs", torch.as_tensor(outputs, dtype=torch.int64))

    @property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {HIDDEN_KEY: (self.synapses.out_features,)}

    def forward(self, inputs: Tensor, state: State, keep: Tensor) -> tuple[Tensor, State]:
        recur, h, outputs = self.synapses.fixed(inputs), state[HIDDEN_KEY], []
        for drive, carry in zip(inputs.unbind(), keep.unsqueeze(-1).unbind(), strict=True):
            h = h * carry
            for _ in range(self.steps):
                target = self.population(recur(h).index_add(1, self.inputs, drive))
                h = target if self.leak == 1 else torch.lerp(h, target, self.leak)
            outputs.append(h[:, self.outputs])
        return torch.stack(outputs), {HIDDEN_KEY: h}

    def extra_repr(self) -> str:
        ends = f"inputs={len(self.inputs)}, outputs={len(self.outputs)}"
        return f"{ends}, steps={self.steps}, leak={self.leak}"


# A stored layer gives only sizes here: its edges and positions are in the state dict.


def _describe_roster(layer: Roster) -> dict[str, Any]:
    return {
        "ids": layer.ids.tolist(),
        "annotations": {name: text.tolist() for name, text in layer.annotations.items()},
        "sizes": layer.sizes,
        "origin": layer.origin,
    }


def _describe_synapses(layer: Synapses) -> dict[str, Any]:
    sizes = {"senders": layer.in_features, "receivers": layer.out_features}
    return {**sizes, "edges": len(layer.values), "mode": layer.mode}


def _build_synapses(senders: int, receivers: int, edges: int, mode: Weights) -> Synapses:
    places = torch.arange(edges)
    return Synapses(
        senders, receivers, places % senders, places // senders, torch.ones(edges), mode
    )


def _describe_population(layer: Population) -> dict[str, Any]:
    return {"size": len(layer.alive), "activation": layer.activation}


def _describe_circuit(layer: Circuit) -> dict[str, Any]:
    return {
        "synapses": _describe_synapses(layer.synapses),
        "inputs": len(layer.inputs),
        "outputs": len(layer.outputs),
        "activation": layer.population.activation,
        "steps": layer.steps,
        "leak": layer.leak,
    }


def _build_circuit(synapses: dict[str, Any], inputs: int, outputs: int, **rest: Any) -> Circuit:
    return Circuit(_build_synapses(**synapses), torch.arange(inputs), torch.arange(outputs), **rest)


register_layer("roster", Roster, _describe_roster)
register_layer("synapses", Synapses, _describe_synapses, _build_synapses)
register_layer("population", Population, _describe_population)
register_layer("circuit", Circuit, _describe_circuit, _build_circuit)
