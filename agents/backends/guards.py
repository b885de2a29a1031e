"""Whether modules, optimisers and torch itself are in the state that a fast path assumes.

A fast path does not call them, so it would miss a hook, a replaced method or a mode. Each guard
lists what is allowed, and declines the rest.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    skip_existing,
)
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim import Adam
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torchrl.modules import (
    ProbabilisticActor,
    SafeProbabilisticModule,
    SafeProbabilisticTensorDictSequential,
)

from ..masks.layers import MaskedLinear, is_mask_hook
from ..natural.unfused import Unfused
from ..networks.cells import CELLS
from ..networks.heads import HEADS
from ..networks.modules import Actor, Critic, _DistributionParameters
from ..networks.network import AppendLogStd, Network
from ..networks.normalizer import Moments, Normalizer
from ..networks.product import Product
from .check import Declined

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_FRAME = (Actor, Critic, _DistributionParameters, SafeProbabilisticModule, Network, nn.ModuleList)
_LAYERS = (nn.Linear, MaskedLinear, nn.Tanh, nn.ReLU, AppendLogStd, *CELLS.values())
_KNOWN = frozenset((*_LAYERS, Normalizer))
_HEADS = {kind.name: kind for kind in (*map(type, HEADS.values()), Product)}
_USERS_ACTORS = (
    ProbabilisticActor,
    ProbabilisticTensorDictSequential,
    SafeProbabilisticTensorDictSequential,
)


def is_built_in(module: nn.Module) -> bool:
    """Whether its class is one that the built-in networks without images are made of."""
    return type(module) in _KNOWN or type(module) in (*_FRAME, Moments)


def require_plain_torch(device: torch.device) -> None:
    """No context or global setting that changes or watches what torch's operators do."""
    modes = _acting(_get_current_function_mode_stack())
    for is_on, what in (
        (device.type != "meta" and torch.is_autocast_enabled(device.type), "autocast is on"),
        (torch.is_anomaly_enabled(), "anomaly detection is on"),
        (torch._C._are_functorch_transforms_active(), "a torch.func transform is under way"),
        (torch.autograd.forward_ad._current_level >= 0, "forward-mode autograd is on"),
        (skip_existing(), "TensorDict skips existing entries"),
        (torch.jit.is_tracing(), "it is being traced"),
        (_acting(_get_current_dispatch_mode_stack()), "a dispatch mode is on"),
        (modes - {Unfused, DeviceContext}, "a function mode is on"),
        (any(getattr(modules, f"_global{name}") for name in HOOKS), "all modules have a hook"),
    ):
        if is_on:
            raise Declined(what)


def _acting(modes: list[Any]) -> set[type]:
    """The kinds of mode, but for those by which the CUDA backend records."""
    return {type(mode) for mode in modes if not hasattr(mode, "only_watches")}


def require_built_in(model: Any, role: str, *, any_layers: bool = False) -> None:
    """A built-in actor or critic, unaltered. `any_layers` is for a path that calls them."""
    require_frame(model, role)
    network = model.network
    if has_images(network) and not any_layers:
        raise Declined
    for part in (part for part in (network.normalizer, *network.layers) if part is not None):
        for module in part.modules():
            if change := alteration(module, (type(module),) if any_layers else _KNOWN):
                raise declined(model, role, module, change)


def require_frame(model: Any, role: str) -> None:
    """All of a built-in actor or critic but its network's normaliser and layers."""
    if type(model) not in (Actor, Critic):
        raise Declined(f"the {role} is a {type(model).__name__}, and not a built-in one")
    outer = (model.module, *model.module) if type(model) is Actor else ()
    for module in (model, *outer, model.network, model.network.layers):
        if change := alteration(module, _FRAME):
            raise declined(model, role, module, change)
    if type(model) is Actor and not _has_own_head(model):
        raise Declined("the actor's distribution has been changed")


def require_stock_actor(actor: Any) -> None:
    """A user's actor that ends in TorchRL's own sampler, with nothing odd about either."""
    if change := alteration(actor, _USERS_ACTORS):
        raise Declined(f"the actor {change}")
    *body, sampler = actor._module_iter()
    if change := alteration(sampler, (ProbabilisticTensorDictModule, SafeProbabilisticModule)):
        raise declined(actor, "actor", sampler, change)
    is_odd = actor.return_composite or actor._select_before_return or not actor._requires_sample
    is_odd = is_odd or getattr(actor, "inplace", None) not in (None, True)
    if is_odd or sampler.num_samples or getattr(sampler, "_generator", None) is not None:
        raise Declined("the actor has an option that the kernels lack")
    if body != [*actor._det_part._module_iter()]:
        raise Declined("the actor's modules have been replaced")


def has_images(network: Network) -> bool:
    return any(entry.height_axis is not None for entry in network.entries)


def declined(model: Any, role: str, module: nn.Module | None, change: str) -> Declined:
    """Names `module` by its place in `model`."""
    path = next((path for path, each in model.named_modules() if each is module), "")
    if isinstance(model, Actor | Critic):
        path = path.removeprefix("module").removeprefix(".0.network").lstrip(".")
    return Declined(f"the {role}'s {path} {change}" if path else f"the {role} {change}")


def _has_own_head(actor: Any) -> bool:
    head, (body, sampler, *more) = actor.head, actor.module
    return (
        type(head) is type(body.family) is _HEADS.get(head.name)
        and sampler.distribution_class == head.distribution_class
        and sampler.return_log_prob
        and not sampler.distribution_kwargs
        and not (more or replaced_methods(head) or sampler.safe)
        and getattr(sampler, "_generator", None) is None
    )


def alteration(module: nn.Module, kinds: Collection[type] = _KNOWN, hooks: int = 0) -> str | None:
    """What makes this one module other than a plain instance of one of `kinds`."""
    if type(module) not in kinds:
        return f"is a {type(module).__name__}"
    state = vars(module)
    if sum(map(len, map(state.__getitem__, HOOKS))) != hooks:
        return "has a hook"
    if replaced := replaced_methods(module):
        return f"has its own {min(replaced)}"
    if state.get("_compiled_call_impl") is not None:
        return "is compiled by torch"
    if type(module) in _LAYERS:
        tensors = module._parameters.values()
        if "weight" in state or any(type(p) not in (nn.Parameter, type(None)) for p in tensors):
            return "has a weight that is not a plain parameter"
    return None


def replaced_methods(instance: Any) -> frozenset[str]:
    return _methods(type(instance)).intersection(vars(instance))


@cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


def require_unwatched(parameters: Collection[Tensor]) -> None:
    """For a path that finds gradients without autograd."""
    hooks = (hook for p in parameters for hook in (p._backward_hooks or {}).values())
    if not all(map(is_mask_hook, hooks)) or any(p._post_accumulate_grad_hooks for p in parameters):
        raise Declined("a parameter has a gradient hook")
    places = [p.data_ptr() for p in parameters if not p.is_meta]
    if len({*places}) < len(places):
        raise Declined("two layers share a parameter")


def require_plain_adam(optimizers: list[Any], parameters: list[Tensor]) -> None:
    """It holds just `parameters`, has stepped each equally often, and nobody watches it."""
    if type(optimizer := optimizers[-1]) is not Adam or len(optimizers) > 1:
        raise Declined(f"it has another optimiser ({type(optimizer).__name__})")
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    hooks += _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    if any(hooks) or replaced_methods(optimizer):  # a scheduler wraps `step`
        raise Declined("the optimiser has a hook or a scheduler")
    group, *others = optimizer.param_groups
    if others or sorted(map(id, group["params"])) != sorted(map(id, parameters)):
        raise Declined("the optimiser does not hold just the networks' parameters, in one group")
    if not all(p.requires_grad for p in parameters):
        raise Declined("a parameter is frozen")
    is_coupled = group["weight_decay"] and not group["decoupled_weight_decay"]
    if is_coupled or any(group[key] for key in ("amsgrad", "maximize", "differentiable")):
        raise Declined("Adam has an option that the kernel lacks")
    states: list[Any] = [optimizer.state.get(p) for p in parameters]
    if any(states) and not (
        all(states)
        and len({state["step"].item() for state in states}) == 1
        and all(
            state["exp_avg"].shape == state["exp_avg_sq"].shape == p.shape
            for p, state in zip(parameters, states, strict=True)
        )
    ):
        raise Declined("Adam's state differs between parameters")
