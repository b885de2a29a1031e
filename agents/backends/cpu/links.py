"""Finds the runs of layers that the chain kernel can compute."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...masks.layers import MaskedLinear, mask_of
from ..guards import alteration
from .chain import LINEAR, RELU, TANH
from .launch import compiled_for

_LARGEST = 128 * 128  # weights; a larger layer does better in torch, or run sparse
_ACTIVATIONS: dict[Any, int] = {nn.Tanh: TANH, nn.ReLU: RELU}


class Link(NamedTuple):
    """A linear layer and its activation."""

    weight: Tensor
    mask: Tensor | None
    bias: Tensor
    activation: int


def linked(layers: Iterable[nn.Module]) -> list[Any]:
    """The layers in order, with each such run as a list."""
    parts: list[Any] = []
    for layer in layers:
        run = parts[-1] if parts and isinstance(parts[-1], list) else None
        if link := _link(layer):
            if run and len(run[-1].weight) == link.weight.shape[1]:
                run.append(link)
            else:
                parts.append([link])
        elif run and run[-1].activation == LINEAR and not alteration(layer, _ACTIVATIONS):
            run[-1] = run[-1]._replace(activation=_ACTIVATIONS[type(layer)])
        else:
            parts.append(layer)
    return parts


def _link(layer: Any) -> Link | None:
    if alteration(layer, (nn.Linear, MaskedLinear)):
        return None
    weight, bias, is_masked = layer.weight, layer.bias, type(layer) is MaskedLinear
    mask = mask_of(layer) if is_masked else None
    fits = (
        compiled_for(weight)
        and 0 < weight.numel() <= _LARGEST
        and bias is not None
        and compiled_for(bias)
        and bias.shape == weight.shape[:1]
        and (mask is None or (mask.shape, mask.dtype) == (weight.shape, torch.bool))
        and not (is_masked and (mask_of(layer, "bias") is not None or layer.execution == "sparse"))
    )
    return Link(weight, mask, layer.bias, LINEAR) if fits else None
