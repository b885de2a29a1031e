"""Which operators make the host wait for the device, and which tensors an operator writes."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tag, Tensor

from .tape import leaves

aten: Any = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def reads_device(func: Any, args: Any) -> bool:
    """Whether the host needs a tensor's values, for the operator's result or for its shape."""
    if without_reads(func, args):
        return False
    if func.overloadpacket in _INDEXING:
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(args[1], Tensor))
    return Tag.data_dependent_output in func.tags or Tag.dynamic_output_shape in func.tags


def without_reads(func: Any, args: Any) -> Callable[..., Tensor] | None:
    """The same operator in another form, for two that torch's distributions use."""
    if func is aten.normal.Tensor_Tensor:  # which reads σ, to see that it is not negative
        return _normal
    if func in (aten.index_put.default, aten.index_put_.default) and not any(args[3:]):
        (mask, *others), value = args[1:3]
        if not others and mask.dtype is torch.bool and value.ndim == 0:  # x[mask] = number
            return _fill if func is aten.index_put_.default else _filled
    return None


def _filled(tensor: Tensor, indices: list[Tensor], value: Tensor, *_: Any) -> Tensor:
    return _fill(tensor.clone(), indices, value)


def _fill(tensor: Tensor, indices: list[Tensor], value: Tensor, *_: Any) -> Tensor:
    mask = indices[0][(..., *[None] * (tensor.ndim - indices[0].ndim))]
    return tensor.copy_(torch.where(mask, value, tensor))


def _normal(mean: Tensor, std: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    shape = torch.broadcast_shapes(mean.shape, std.shape)
    return mean.new_empty(shape).normal_(generator=generator).mul_(std).add_(mean)


def written_tensors(func: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    for index, name in _written_arguments(func):
        yield from leaves(args[index] if index < len(args) else kwargs.get(name), Tensor)


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    return [
        (index, each.name)
        for index, each in enumerate(func._schema.arguments)
        # Batch norm's schema does not say that it moves its statistics.
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]
