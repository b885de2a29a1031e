"""Removes units from any model: those that are named, or as many as a saved state has lost."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from ..masks.apply import Model
from ..networks.network import Network
from .chain import hidden_layers, layer_spec, network_of, shrink_network
from .cuts import Cut, apply_cuts, as_optimizers, commit_cuts, keep_mask
from .layer_specs import Units, spec_of
from .plan import plan_cuts
from .replace import find_module
from .trace import sandbox


def remove_units(
    model: Model,
    name: str,
    indices: Iterable[int] | int,
    *,
    example_inputs: Any = None,
    optimizers: Iterable[Optimizer] = (),
) -> Model:
    """Remove the outputs `indices` of the layer `name`, and all that depends on them, in place.

    The model then computes what it did with those units silenced. `example_inputs` is its one
    argument, a tuple of arguments or a dict of keyword arguments; a built-in actor or critic needs
    none. Shrunken layers get new parameters, which `optimizers` take over with their surviving
    moments. All gradients are cleared. A request that can't be met raises a ValueError and changes
    nothing. Returns `model`.
    """
    optimizers = as_optimizers(optimizers)
    if (network := network_of(model)) is not None:
        path = next(path for path, module in model.named_modules() if module is network)
        name = name.removeprefix(f"{path}.").removeprefix("network.")
        shrink_network(network, {name: indices}, optimizers=optimizers)
        return model
    if example_inputs is None:
        raise ValueError("example_inputs is needed, to see where the units of your model go")
    layer = find_module(model, name)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no size yet: run it once first")
    if any(isinstance(module, jit.ScriptModule) for module in model.modules()):
        raise ValueError("the model holds TorchScript, through which units can't be followed")
    if prune.is_pruned(model):
        raise ValueError(
            "the model holds hooks of torch.nn.utils.prune: call apply_masks(model) first, "
            "which adopts their masks"
        )
    spec = spec_of(layer)
    if spec is None:
        raise ValueError(
            f"{name!r} is a {type(layer).__name__}, which is not supported. Units can be removed "
            "from linear, convolution (plain or depthwise), batch norm, embedding and recurrent "
            "layers that have their stock forward method and parameters"
        )
    request = Cut(spec.outputs, keep_mask(indices, spec.outputs.size, name))
    commit_cuts(model, plan_cuts(model, example_inputs, request), optimizers)
    return model


def resize_to(
    model: Model, state_dict: Mapping[str, Tensor], *, optimizers: Iterable[Optimizer] = ()
) -> Model:
    """Shrink the layers of `model` to their shapes in `state_dict`, and return it.

    Nothing is loaded: go on with `load_state_dict`, on the model and on `optimizers`. If no removal
    of units gives those shapes, a ValueError names the tensor and nothing is changed.
    """
    optimizers = as_optimizers(optimizers)
    names = {module: name for name, module in model.named_modules()}
    cuts = []
    for units in _shrinkable(model):
        for name, dim, _ in units.axes[:1]:
            own = getattr(units.layer, name)
            saved = state_dict.get(f"{names[units.layer]}.{name}".lstrip("."), own)
            if saved.ndim == own.ndim:
                size = units.size * saved.shape[dim] // own.shape[dim]
                if 0 < size < units.size:
                    cuts.append(Cut(units, torch.arange(units.size, device="cpu") < size))
    with sandbox(model):
        apply_cuts(cuts)
        for key, own in model.state_dict().items():
            if isinstance(own, Tensor) and state_dict.get(key, own).shape != own.shape:
                raise ValueError(
                    f"{key!r} was saved with shape {tuple(state_dict[key].shape)}, and removing "
                    f"units from this model comes no nearer than {tuple(own.shape)}"
                )
    commit_cuts(model, cuts, optimizers)
    return model


def _shrinkable(model: nn.Module) -> Iterator[Units]:
    settled = set()
    for module in model.modules():
        if isinstance(module, Network):
            # Its other sizes are the env's, so a difference there means the wrong file.
            settled.update(module.modules())
            for hidden in hidden_layers(module).values():
                yield from (hidden.units, hidden.consumers)
        elif module not in settled and (spec := layer_spec(module)):
            yield from spec.sides
