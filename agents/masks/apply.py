"""Puts masks on a model's layers, and changes them later."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from ..optimizers import move_state
from .layers import MASKED_FORMS, Masked, MaskedWeight, mask_of

Model = TypeVar("Model", bound=nn.Module)


def apply_masks(
    model: Model, masks: Mapping[str, Any] | None = None, *, optimizers: Iterable[Optimizer] = ()
) -> Model:
    """Mask `model` in place and return it.

    `masks` maps names from `model.named_parameters()` to arrays of 0 and 1 that broadcast to the
    parameter. Masks left by `torch.nn.utils.prune` are always adopted. Parameters keep their
    identity, so an existing optimiser goes on working; pass it in `optimizers` to clear its
    moments for the weights that change. On bad input nothing is changed.
    """
    pruned = _pruned_parameters(model)
    if masks is None and not pruned and not any(isinstance(m, Masked) for m in model.modules()):
        raise ValueError("no masks were given, and torch.nn.utils.prune has left none to adopt")
    wanted = {path: _adopted_mask(layer, name) for path, (layer, name) in pruned.items()}
    wanted.update(masks or {})
    plan = []
    for path, values in wanted.items():
        layer, name = pruned.get(path) or _find_parameter(model, path)
        if not _takes_masks(layer):
            raise ValueError(
                f"{path!r} belongs to a {type(layer).__name__}, which can't be masked. "
                f"These can: {', '.join(kind.__name__ for kind in MASKED_FORMS)}"
            )
        plan.append((path, layer, name, as_mask(values, getattr(layer, name).shape, path)))

    optimizers = list(optimizers)
    for path, (layer, name) in pruned.items():
        _undo_prune(layer, name, model.get_parameter(f"{path}_orig"))
    for path, layer, name, mask in plan:
        if not isinstance(layer, Masked):
            layer.__class__ = MASKED_FORMS[type(layer)]
        weight = layer.get_parameter(name)
        if mask_of(layer, name) is None:
            layer.register_buffer(f"{name}_mask", torch.ones_like(weight, dtype=torch.bool))
        target = MaskedWeight(path, weight, layer.get_buffer(f"{name}_mask"))
        set_mask(target, mask.to(weight.device), optimizers)
    return model


@torch.no_grad()
def set_mask(target: MaskedWeight, mask: Tensor, optimizers: Iterable[Optimizer] = ()) -> None:
    """Change a mask in place. Weights that leave or join it start from zero, moments included."""
    cleared = ~(target.mask & mask)
    target.weight.masked_fill_(cleared, 0.0)
    if target.weight.grad is not None:
        target.weight.grad.masked_fill_(cleared, 0.0)
    # In place, because losses and collector workers may hold this very tensor.
    target.mask.copy_(mask)
    move_state(optimizers, target.weight, target.weight, lambda t: t.masked_fill(cleared, 0.0))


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


def maskable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weight matrices and kernels that can take a mask, by name. Biases are left out."""
    return {
        f"{prefix}.{name}".lstrip("."): weight
        for prefix, layer in model.named_modules()
        if _takes_masks(layer)
        for name, weight in layer.named_parameters(recurse=False)
        if weight.ndim > 1
    }


def _find_parameter(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    if path not in dict(model.named_parameters(remove_duplicate=False)):
        choices = ", ".join(maskable_weights(model))
        raise ValueError(f"the model has no parameter {path!r}. Those that take masks: {choices}")
    prefix, _, name = path.rpartition(".")
    return model.get_submodule(prefix), name


def _takes_masks(layer: nn.Module) -> bool:
    # A subclass may read its weight in a way of its own, and would then ignore the mask.
    return isinstance(layer, Masked) or type(layer) in MASKED_FORMS


def _pruned_parameters(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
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
