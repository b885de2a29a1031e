"""Describes an actor's architecture as plain data, so that it is stored without pickling."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..masks.apply import apply_masks
from ..masks.layers import MASKED_FORMS
from .heads import HEADS
from .modules import Actor
from .network import AppendLogStd, Network
from .recurrent import ResettableLSTM

Arguments = dict[str, Any]

_describers: dict[type[nn.Module], tuple[str, Callable[[Any], Arguments]]] = {}
_builders: dict[str, Callable[..., nn.Module]] = {}


def register_layer(
    kind: str,
    layer_type: type[nn.Module],
    describe: Callable[[Any], Arguments],
    build: Callable[..., nn.Module] | None = None,
) -> None:
    """Make a layer type storable. Stored files hold `kind` and the arguments, so both are fixed.

    `describe(layer)` returns JSON data. `build(**data)`, by default the type itself, returns a
    layer into which the original's state dict loads.
    """
    _describers[layer_type] = _describers[MASKED_FORMS.get(layer_type, layer_type)] = kind, describe
    _builders[kind] = build or layer_type


def describe_actor(actor: nn.Module) -> Arguments | None:
    """None for an actor with parts of the user's own, whose code only the user has."""
    if type(actor) is not Actor or any(type(x) not in _describers for x in actor.network.layers):
        return None
    layers = []
    for layer in actor.network.layers:
        kind, describe = _describers[type(layer)]
        layers.append({"kind": kind, "arguments": describe(layer)})
    return {
        "family": actor.head.name,
        "observation_shape": list(actor.network.observation_shape),
        "normalize": actor.network.normalizer is not None,
        "layers": layers,
    }


def rebuild_actor(blueprint: Arguments, weights: Mapping[str, Tensor]) -> Actor:
    """The actor that `blueprint` describes, holding `weights`, which is its state dict."""
    # Layers draw initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        layers = [_builders[layer["kind"]](**layer["arguments"]) for layer in blueprint["layers"]]
    network = Network(blueprint["observation_shape"], layers, blueprint["normalize"])
    actor = Actor(network, HEADS[blueprint["family"]])
    if all(weights[name].dtype is torch.float64 for name, _ in actor.named_parameters()):
        actor.double()
    add_saved_masks(actor, weights)
    actor.load_state_dict(weights)
    return actor


def add_saved_masks(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give `model` the masks that its saved state dict has and it lacks."""
    present = model.state_dict()
    masks = {
        name: weights[f"{name}_mask"]
        for name, _ in model.named_parameters()
        if f"{name}_mask" in weights and f"{name}_mask" not in present
    }
    if masks:
        apply_masks(model, masks)


def _attributes(*names: str) -> Callable[[Any], Arguments]:
    return lambda layer: {name: getattr(layer, name) for name in names}


def _with_bias(*names: str) -> Callable[[Any], Arguments]:
    return lambda layer: {**_attributes(*names)(layer), "bias": layer.bias is not None}


_CONVOLUTION = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation")
register_layer("linear", nn.Linear, _with_bias("in_features", "out_features"))
register_layer("conv1d", nn.Conv1d, _with_bias(*_CONVOLUTION, "groups", "padding_mode"))
register_layer("lstm", ResettableLSTM, _attributes("input_size", "hidden_size", "num_layers"))
register_layer("log_std", AppendLogStd, lambda layer: {"size": len(layer.log_std)})
register_layer("flatten", nn.Flatten, _attributes("start_dim", "end_dim"))
register_layer("tanh", nn.Tanh, _attributes())
register_layer("relu", nn.ReLU, _attributes())
