"""Replaces a submodule, with the optimisers following."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..masks.apply import Model
from ..optimizers import drop, places_of
from .cuts import as_optimizers


def replace_module(
    model: Model, name: str, new: nn.Module, *, optimizers: Iterable[Optimizer] = ()
) -> Model:
    """Put `new` in the place of the submodule `name`, and return `model`.

    Parameters that leave the model leave `optimizers` too. Each new one joins the group of the one
    it succeeds, with no moments yet. All others keep their state. `new` takes over the training
    mode of the old submodule.
    """
    optimizers = as_optimizers(optimizers)
    if not isinstance(new, nn.Module):
        raise TypeError(f"the replacement must be an nn.Module, not a {type(new).__name__}")
    if not name:
        raise ValueError("name a submodule: the model itself can't be replaced in place")
    old = find_module(model, name)
    parent = model.get_submodule(name.rpartition(".")[0])
    if parent in new.modules():
        raise ValueError(f"the replacement holds the parent of {name!r}, so it would hold itself")

    before = set(model.parameters())
    predecessors = dict(old.named_parameters()) or _neighbours(model, name, optimizers)
    for key, parameter in new.named_parameters():
        if predecessors and parameter not in before and not places_of(parameter, optimizers):
            alike = [p for p in predecessors.values() if p.ndim == parameter.ndim]
            predecessor = predecessors.get(key, [*alike, *predecessors.values()][0])
            for group, index in places_of(predecessor, optimizers):
                group["params"].insert(index, parameter)
                if "param_names" in group:
                    group["param_names"].insert(index, f"{name}.{key}")
    model.set_submodule(name, new.train(old.training))
    for parameter in before - set(model.parameters()):
        drop(optimizers, parameter)
    model.zero_grad()
    return model


def find_module(model: nn.Module, name: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if name not in modules:
        choices = ", ".join(key for key, module in modules.items() if not any(module.children()))
        raise ValueError(f"the model has no submodule {name!r}. Its layers are: {choices}")
    return modules[name]


def _neighbours(model: nn.Module, name: str, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """The trained parameters of the nearest ancestor that has some."""
    while name:
        name = name.rpartition(".")[0]
        nearby = model.get_submodule(name).named_parameters(prefix=name)
        if trained := {key: weight for key, weight in nearby if places_of(weight, optimizers)}:
            return trained
    return {}
