"""Puts masks on a model's layers, and changes them later."""

import re
import warnings
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import and_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from ..optimizers import move_state
from .allocation import Allocation, random_masks
from .layers import Masked, MaskedWeight, mask_of, masked_form, masked_weights
from .paths import unreached_caution
from .weights import (
    Holder,
    holders,
    maskable_weights,
    obstacle,
    plain_name,
    require_sizes,
    unmaskable_weights,
)

Model = TypeVar("Model", bound=nn.Module)

_BEFORE_A_NETWORK = re.compile(r"^module\.(0\.network\.|(?=layers\.))")  # an actor's, a critic's


def apply_masks(
    model: Model,
    masks: Mapping[str, Any] | None = None,
    *,
    sparsity: float | None = None,
    allocation: Allocation = "erk",
    optimizers: Iterable[Optimizer] = (),
) -> Model:
    """Mask `model` in place and return it.

    `masks` maps names from `model.named_parameters()` to arrays of 0 and 1 that broadcast to the
    parameter. With `sparsity`, the other weights get random masks, spread by `allocation`, as in
    `make_actor`. Masks left by `torch.nn.utils.prune` are always adopted. Parameters keep their
    identity, so an existing optimiser goes on working; pass it in `optimizers` to clear its
    moments for the weights that change. On bad input nothing is changed.
    """
    pruned, optimizers = pruned_parameters(model), list(optimizers)
    is_masked = pruned or any(isinstance(layer, Masked) for layer in model.modules())
    if masks is None and sparsity is None and not is_masked:
        raise ValueError("no masks were given, and torch.nn.utils.prune has left none to adopt")
    if sparsity is not None:
        if pruned:
            raise ValueError("adopt the masks of torch.nn.utils.prune first: apply_masks(model)")
        require_maskable(model, "apply_masks")
    plan = _plan(model, masks or {}, pruned)
    if sparsity is not None:
        drawn = random_masks(model, sparsity, allocation)
        plan = {weight: drawn[path] for path, weight in maskable_weights(model).items()} | plan

    for path, (layer, name) in pruned.items():
        _undo_prune(layer, name, model.get_parameter(f"{path}_orig"))
    places = holders(model)
    for weight, mask in plan.items():
        set_mask(_attach(model, weight, places[weight]), mask.to(weight.device), optimizers)
    if sparsity:
        warn_once(unmaskable_caution(model, "apply_masks"))
    if sparsity is not None:
        warn_once(unreached_caution(model))
    return model


class MaskWarning(UserWarning):
    """The masks hold, but may not be what the user meant."""


def warn_once(caution: str | None) -> None:
    """From one place, so that Python shows it once though a builder and a trainer both find it."""
    if caution:
        warnings.warn(caution, MaskWarning, stacklevel=1)


def require_maskable(model: nn.Module, who: str) -> None:
    require_sizes(model)
    if not maskable_weights(model):
        raise ValueError(f"{who} found no layer that takes a mask{_others(model)}")


def _others(model: nn.Module) -> str:
    return "".join(f". {path} is in {why}" for path, why in unmaskable_weights(model).items())


def unmaskable_caution(model: nn.Module, who: str) -> str | None:
    named = ", ".join(f"{path} (in {why})" for path, why in unmaskable_weights(model).items())
    caution = f"{who} can't mask {named}. The sparsity asked for holds for the other weights only"
    return caution if named else None


def _plan(
    model: nn.Module, masks: Mapping[str, Any], pruned: dict[str, tuple[nn.Module, str]]
) -> dict[nn.Parameter, Tensor]:
    """The checked mask of each parameter that is to get one."""
    places = holders(model)
    named = {short_name(path): p for path, p in model.named_parameters(remove_duplicate=False)}
    wanted = {short_name(path): (path, _adopted_mask(*where)) for path, where in pruned.items()}
    wanted |= {short_name(str(path)): (path, values) for path, values in masks.items()}
    plan = _unshared(model)
    given: dict[nn.Parameter, str] = {}
    for key, (path, values) in wanted.items():
        if (weight := named.get(key)) is None:
            choices = ", ".join(maskable_weights(model))
            raise ValueError(
                f"the model has no parameter {path!r}. Those that take masks: {choices}"
                + _others(model)
            )
        if nn.parameter.is_lazy(weight):
            require_sizes(model)
        if why := obstacle(places[weight]):
            raise ValueError(f"{path!r} belongs to {why}, which can't be masked")
        mask = as_mask(values, weight.shape, path)
        if weight in given and not mask.cpu().equal(plan[weight].cpu()):
            raise ValueError(f"{given[weight]!r} and {path!r} are one parameter: give it one mask")
        plan[weight], given[weight] = mask, path
    return plan


def share_masks(model: nn.Module) -> None:
    """Give one mask to all the layers that hold a weight, if they were masked apart."""
    for weight, mask in _unshared(model).items():
        set_mask(_attach(model, weight, holders(model)[weight]), mask)


def _unshared(model: nn.Module) -> dict[nn.Parameter, Tensor]:
    places, found = holders(model), {}
    for weight, masks in masked_weights(model):
        first, *others = masks.values()
        agree = len(masks) == len(places[weight]) and all(map(first.equal, others))
        if not (agree or obstacle(places[weight])):
            found[weight] = reduce(and_, others, first)
    return found


def short_name(path: str) -> str:
    """So that the masks of a saved actor or critic fit its network, compiled or not."""
    return _BEFORE_A_NETWORK.sub("", plain_name(path))


def _attach(model: nn.Module, weight: nn.Parameter, places: list[Holder]) -> MaskedWeight:
    """Give a mask to each layer that holds `weight` and has none. They share one."""
    masks = [mask for at in places if (mask := mask_of(at.layer, at.name)) is not None]
    shared = masks[0] if masks else torch.ones_like(weight, dtype=torch.bool)
    for path, layer, name in places:
        if not isinstance(layer, Masked):
            layer.__class__ = masked_form(type(layer))
        if mask_of(layer, name) is None:
            layer.register_buffer(f"{name}_mask", shared)
        layer.pair_masks()  # pyright: ignore[reportCallIssue]
        # Reading it hooks its gradient. Code that is compiled, or takes it from `parameters()`,
        # or shares it from outside `model`, never would. The layers of a plain chain are only
        # called, and are spared the cost.
        parent = model.get_submodule(".".join(path.split(".")[:-2]))
        if type(parent) not in (nn.Sequential, nn.ModuleList):
            getattr(layer, name)
    return MaskedWeight(weight, {at.path: at.layer.get_buffer(f"{at.name}_mask") for at in places})


@torch.no_grad()
def set_mask(target: MaskedWeight, mask: Tensor, optimizers: Iterable[Optimizer] = ()) -> None:
    """Change a mask in place. Weights that leave or join it start from zero, moments included."""
    cleared = ~(target.mask & mask)
    target.weight.masked_fill_(cleared, 0.0)
    if target.weight.grad is not None:
        target.weight.grad.masked_fill_(cleared, 0.0)
    target.write(mask)
    move_state(optimizers, target.weight, target.weight, lambda t: t.masked_fill(cleared, 0.0))


def add_saved_masks(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Give `model` the masks that its saved state dict has and it lacks."""
    saved = {plain_name(key): value for key, value in state.items()}
    present = set(map(plain_name, model.state_dict()))
    masks = {
        name: saved[key]
        for name, _ in model.named_parameters(remove_duplicate=False)
        if (key := f"{plain_name(name)}_mask") in saved and key not in present
    }
    if masks:
        apply_masks(model, masks)


def as_mask(values: Any, shape: torch.Size, path: str) -> Tensor:
    """`values` as a boolean tensor of `shape`, or a ValueError that says why it can't be one."""
    try:
        mask = torch.as_tensor(values.toarray() if hasattr(values, "toarray") else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"the mask for {path!r} is not an array of numbers: {error}") from None
    stray = mask[(mask != 0) & (mask != 1)]
    if stray.numel():
        raise ValueError(
            f"the mask for {path!r} is not binary: it holds {stray[0].item():g}. Use only 0 and 1"
        )
    try:
        return mask.bool().broadcast_to(shape)
    except RuntimeError:
        transposed = mask.ndim == 2 and mask.shape[::-1] == shape
        hint = ". It looks transposed: weights are [outputs, inputs]" if transposed else ""
        raise ValueError(
            f"the mask for {path!r} has shape {tuple(mask.shape)}, which does not broadcast to "
            f"the weight's {tuple(shape)}{hint}"
        ) from None


def pruned_parameters(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    return {
        f"{prefix}.{hook._tensor_name}".lstrip("."): (layer, hook._tensor_name)
        for prefix, layer in model.named_modules()
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    }


def _adopted_mask(layer: nn.Module, name: str) -> Tensor:
    mask = layer.get_buffer(f"{name}_mask") != 0
    if not isinstance(layer, Masked):
        return mask
    # torch's pruning has overwritten our mask, which now shows only as the weights that it zeroed.
    return mask & (layer.get_parameter(f"{name}_orig") != 0)


def _undo_prune(layer: nn.Module, name: str, original: nn.Parameter) -> None:
    values = original.detach().clone()
    prune.remove(layer, name)
    # prune.remove zeroes what it had masked, but the caller's own mask may keep those weights.
    original.data.copy_(values)
