"""Replaces a submodule, with the optimisers following."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..optimizers import HoldsPending
from .cuts import as_optimizers

Model = TypeVar("Model", bound=nn.Module)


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
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    predecessors = dict(old.named_parameters()) or _neighbours(model, name, groups)
    for key, parameter in new.named_parameters():
        if predecessors and parameter not in before and not _holding(groups, parameter):
            alike = [p for p in predecessors.values() if p.ndim == parameter.ndim]
            predecessor = predecessors.get(key, [*alike, *predecessors.values()][0])
            for group in _holding(groups, predecessor):
                _insert(group, parameter, f"{name}.{key}", before=predecessor)
    model.set_submodule(name, new.train(old.training))
    for parameter in before - set(model.parameters()):
        for optimizer in optimizers:
            _drop(optimizer, parameter)
    model.zero_grad()
    return model


def find_module(model: nn.Module, name: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if name not in modules:
        choices = ", ".join(key for key, module in modules.items() if not any(module.children()))
        raise ValueError(f"the model has no submodule {name!r}. Its layers are: {choices}")
    return modules[name]


def _neighbours(model: nn.Module, name: str, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The trained parameters of the nearest ancestor that has some."""
    while name:
        name = name.rpartition(".")[0]
        nearby = model.get_submodule(name).named_parameters(prefix=name)
        if trained := {key: weight for key, weight in nearby if _holding(groups, weight)}:
            return trained
    return {}


def _holding(groups: Sequence[dict[str, Any]], parameter: Tensor) -> list[dict[str, Any]]:
    return [group for group in groups if any(held is parameter for held in group["params"])]


def _place(group: dict[str, Any], parameter: Tensor) -> int:
    return [id(held) for held in group["params"]].index(id(parameter))


def _insert(group: dict[str, Any], parameter: Tensor, path: str, before: Tensor) -> None:
    place = _place(group, before)
    group["params"].insert(place, parameter)
    if "param_names" in group:
        group["param_names"].insert(place, path)


def _drop(optimizer: Optimizer, parameter: Tensor) -> None:
    optimizer.state.pop(parameter, None)
    for group in _holding(optimizer.param_groups, parameter):
        place = _place(group, parameter)
        del group["params"][place]
        if "param_names" in group:
            del group["param_names"][place]
        if isinstance(optimizer, HoldsPending):
            _forget_queued(optimizer, parameter, optimizer.param_groups)


def _forget_queued(optimizer: HoldsPending, old: Tensor, groups: Sequence[dict[str, Any]]) -> None:
    """Queued gradients can only be moved, so those of `old` are overwritten by a survivor's own."""
    survivors = (p for group in groups for p in group["params"] if p.requires_grad)
    if (survivor := next(survivors, None)) is not None:
        optimizer.move_pending(old, old, lambda _: torch.zeros_like(survivor))
        optimizer.move_pending(survivor, old, lambda queued: queued)
        optimizer.move_pending(old, survivor, lambda queued: queued)
