"""Removes units from a layer of any model."""

from collections.abc import Iterable
from typing import Any

from torch import jit, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from .chain import network_of, shrink_network
from .cuts import Cut, as_optimizers, commit_cuts, keep_mask
from .layer_specs import spec_of
from .plan import Planner
from .replace import Model, find_module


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
        full_names = {module: full for full, module in model.named_modules()}
        short_names = {
            alias: short
            for short, module in network.named_modules()
            for alias in (full_names[module], f"network.{short}")
        }
        shrink_network(network, {short_names.get(name, name): indices}, optimizers=optimizers)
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
    commit_cuts(model, Planner(model, example_inputs).plan(request), optimizers)
    return model
