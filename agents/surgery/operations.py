"""How units pass through tensor operations.

Beside each tensor travels an integer tensor of its shape, which labels each value with its unit.
A rule gives the labels of an operation's result. Units that enter any other operation are blocked.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .dependencies import NO_UNIT, DependencyGraph, as_label, unbroadcast

MOVING = """
    T mT cat chunk concat concatenate expand expand_as flatten flip getitem hstack moveaxis movedim
    narrow permute repeat repeat_interleave reshape reshape_as roll select split squeeze stack
    swapaxes swapdims t tensor_split tile transpose unbind unflatten unsqueeze view view_as vstack
    broadcast_to index_select
"""
ELEMENTWISE = """
    abs add addcmul alpha_dropout atan bfloat16 bool celu clamp clamp_max clamp_min clip clone
    contiguous cos cpu cuda data detach div double dropout dropout1d dropout2d dropout3d elu eq erf
    exp expm1 float ge gelu gt half hardshrink hardsigmoid hardswish hardtanh le leaky_relu lerp log
    log1p log_sigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg pow prelu
    rdiv reciprocal relu relu6 rpow rsqrt rsub selu sigmoid sign silu sin softplus softshrink
    softsign sqrt square sub subtract tanh tanhshrink threshold true_divide truediv where
    iadd imul isub itruediv radd rmul
"""
CONVERTING = "requires_grad to type type_as"
REDUCING = "amax amin logsumexp max mean min std sum var"
CREATING = """
    empty_like full_like new_empty new_full new_ones new_tensor new_zeros ones_like rand_like
    randn_like zeros_like
"""
ESCAPING = "array item numpy tolist"
"""Operations that pass values on although they return no tensor."""


class Call(NamedTuple):
    """One finished operation, and the means to look up and couple the labels of its operands."""

    name: str
    module: str  # a description of the module whose forward method ran it
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    labels_of: Callable[[Tensor], Tensor]
    graph: DependencyGraph

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def name_of(function: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__add__` alike."""
    name = getattr(function, "__name__", str(function))
    return (function.__self__.__name__ if name == "__get__" else name).strip("_")


def result_labels(call: Call) -> list[Tensor]:
    """The labels of each tensor in the result, in a shape that broadcasts to it."""
    name = call.name if call.args else ""  # the rules look for their operand in first place
    if name in MOVING.split():
        return _moved(call)
    if name in ELEMENTWISE.split():
        return _elementwise(call)
    if name in REDUCING.split():
        return _reduced(call)
    if name in CREATING.split():
        return [as_label(NO_UNIT)]
    if name in CONVERTING.split():
        return [call.labels_of(call.args[0])]
    if name == "copy":
        return [call.labels_of(call.argument(1, "other"))]
    if name in ("interpolate", "pad") or "_pool" in name:
        return _spatial(call)
    if name in ("softmax", "log_softmax") and (dim := call.argument(1, "dim")) is not None:
        return [_mixed_along(call, [dim])]
    return _unknown(call)


def scalar_operands(call: Call) -> list[float]:
    """The plain numbers in an arithmetic operation, such as n in `x / n`."""
    operands = (*call.args, *call.kwargs.values()) if call.name in ELEMENTWISE.split() else ()
    return [float(operand) for operand in operands if isinstance(operand, int | float)]


def _unknown(call: Call) -> list[Tensor]:
    reason = f"pass through {call.name} in {call.module}, which is not supported"
    for operand in tensors_in(call.args, call.kwargs):
        call.graph.block(call.labels_of(operand), reason)
    return [as_label(NO_UNIT) for _ in tensors_in(call.result)]


def _moved(call: Call) -> list[Tensor]:
    """The operation only rearranges values, so it can rearrange their labels too."""
    if any(isinstance(argument, torch.dtype) for argument in call.args):
        return _unknown(call)
    labels = tree_map_only(Tensor, lambda t: call.labels_of(t).contiguous(), call.args[0])
    args, kwargs = tree_map_only(Tensor, Tensor.cpu, (call.args[1:], call.kwargs))
    return tensors_in(call.function(labels, *args, **kwargs))


def assigned_labels(call: Call) -> Tensor:
    """The labels of `target` after `target[index] = value`."""
    target, index, value = call.args
    labels = call.labels_of(target).clone(memory_format=torch.contiguous_format)
    if isinstance(value, Tensor):
        labels[tree_map_only(Tensor, Tensor.cpu, index)] = call.labels_of(value)
    return labels


def _elementwise(call: Call) -> list[Tensor]:
    """Values that meet are coupled, as in a residual sum."""
    if not isinstance(call.result, Tensor) or (call.name == "where" and len(call.args) == 1):
        return _unknown(call)
    shape = call.result.shape
    operands = [call.labels_of(tensor) for tensor in tensors_in(call.args, call.kwargs)]
    operands = [labels[(None,) * (len(shape) - labels.ndim)] for labels in operands]
    varying = torch.broadcast_shapes(*(unbroadcast(labels).shape for labels in operands))
    merged = as_label(NO_UNIT)
    for labels in sorted(operands, key=Tensor.numel, reverse=True):
        # One value spread over many units, such as a scale or a gate, belongs to none of them.
        if all(have >= need for have, need in zip(labels.shape, varying, strict=True)):
            labels = unbroadcast(labels)
            call.graph.couple(merged, labels)
            merged = torch.where((merged <= NO_UNIT) & (labels > NO_UNIT), labels, merged)
            merged = torch.where(merged == NO_UNIT, labels, merged)
    return [merged]


def _mixed_along(call: Call, dims: Sequence[int]) -> Tensor:
    """Labels of length 1 along `dims`. Different units that are mixed along them are blocked."""
    labels = unbroadcast(call.labels_of(call.args[0]))
    if not dims or not labels.numel():
        return labels
    low, high = labels.amin(tuple(dims), keepdim=True), labels.amax(tuple(dims), keepdim=True)
    mixed = torch.where(low == high, NO_UNIT, labels)
    call.graph.block(mixed, f"are mixed with other units by {call.name} in {call.module}")
    return torch.where(low == high, low, NO_UNIT)


def _reduced(call: Call) -> list[Tensor]:
    dims, source = call.argument(1, "dim"), call.args[0]
    if isinstance(dims, Tensor):  # torch.max(a, b)
        return _elementwise(call)
    if type(dims) not in (int, tuple, list) or not source.ndim:
        return _unknown(call)
    dims = [dims] if isinstance(dims, int) else list(dims) or list(range(source.ndim))
    labels = _mixed_along(call, dims)
    results = tensors_in(call.result)
    return [labels if results[0].ndim == source.ndim else labels.squeeze(dims)] * len(results)


def _spatial(call: Call) -> list[Tensor]:
    """Pooling, padding and resampling act on the last few dimensions, and on each channel alone."""
    if call.name == "interpolate":
        count = call.args[0].ndim - 2
    elif call.name == "pad":
        widths = call.argument(1, "pad")
        count = math.ceil(max((i + 1 for i, w in enumerate(widths) if w), default=0) / 2)
    else:
        count = int(call.name.partition("_pool")[2][0])
    return [_mixed_along(call, range(-count, 0))] * len(tensors_in(call.result))
