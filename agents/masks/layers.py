"""Torch layers whose weights act through a boolean mask.

The mask of the parameter `name` is the buffer `name_mask`. A plain subclass with a buffer is the
only form that survives deepcopy, pickling and TorchRL's weight sync: the hooks of
`torch.nn.utils.prune` break the first, and parametrizations break the second.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .sparse_autograd import is_traced, sparse_linear
from .sparse_choice import Execution, choose_pattern
from .sparse_pattern import Pattern


class Masked(nn.Module):
    """Marks a layer whose forward pass reads its weights through `masked_weight`."""


def mask_of(layer: nn.Module, name: str = "weight") -> Tensor | None:
    return layer._buffers.get(f"{name}_mask")


def masked_weight(layer: nn.Module, name: str = "weight") -> Any:
    """The parameter as it acts: zero wherever it is masked, whatever value is stored there."""
    weight, mask = getattr(layer, name), mask_of(layer, name)
    return weight if mask is None else torch.where(mask, weight, 0.0)


class MaskedWeight(NamedTuple):
    """One masked parameter. `path` is its name in the model's `named_parameters()`."""

    path: str
    weight: nn.Parameter
    mask: Tensor


def masked_weights(model: nn.Module) -> Iterator[MaskedWeight]:
    for prefix, layer in model.named_modules():
        if isinstance(layer, Masked):
            for name, weight in layer.named_parameters(recurse=False):
                if (mask := mask_of(layer, name)) is not None:
                    yield MaskedWeight(f"{prefix}.{name}".lstrip("."), weight, mask)


class MaskedLinear(Masked, nn.Linear):
    """Runs on its active weights alone when that is faster. See `set_execution`."""

    execution: Execution = "auto"  # on the class, since masking a layer does not run __init__

    def sparse_pattern(self, rows: int) -> Pattern | None:
        """The current mask's pattern, or None if a batch of `rows` should run dense."""
        mask = mask_of(self)
        if mask is None or self.execution == "dense":
            return None
        return choose_pattern(self, mask, rows, forced=self.execution == "sparse")

    def forward(self, input: Tensor) -> Tensor:
        bias = masked_weight(self, "bias")
        if not is_traced(input) and input.ndim and input.shape[-1]:
            pattern = self.sparse_pattern(input.numel() // input.shape[-1])
            if pattern is not None:
                return sparse_linear(pattern, self.weight, input, bias)
        return F.linear(input, masked_weight(self), bias)


def set_execution(model: nn.Module, execution: Execution) -> None:
    """Make the masked linear layers of `model` run "dense", "sparse" or, by default, "auto"."""
    if execution not in get_args(Execution):
        raise ValueError(f"execution must be one of {get_args(Execution)}, not {execution!r}")
    for layer in model.modules():
        if isinstance(layer, MaskedLinear):
            layer.execution = execution


class _MaskedConvolution(Masked, nn.modules.conv._ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, masked_weight(self), masked_weight(self, "bias"))


class MaskedConv1d(_MaskedConvolution, nn.Conv1d):
    pass


class MaskedConv2d(_MaskedConvolution, nn.Conv2d):
    pass


class MaskedConv3d(_MaskedConvolution, nn.Conv3d):
    pass


class _SwapsWeights(Masked):
    """For layers whose stock forward reads attributes: lends it the masked weights for one call."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stored = dict(self._parameters)
        self._parameters.update({name: masked_weight(self, name) for name in stored})
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._parameters.update(stored)


class MaskedConvTranspose1d(_SwapsWeights, nn.ConvTranspose1d):
    pass


class MaskedConvTranspose2d(_SwapsWeights, nn.ConvTranspose2d):
    pass


class MaskedConvTranspose3d(_SwapsWeights, nn.ConvTranspose3d):
    pass


class _MaskedRecurrent(Masked, nn.RNNBase):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._update_flat_weights()
        stored = self._flat_weights
        self._flat_weights = [masked_weight(self, name) for name in self._flat_weights_names]
        try:
            return super().forward(*args, **kwargs)
        finally:
            # A tensor with a graph must not stay on the module, or deepcopy fails.
            self._flat_weights = stored


class MaskedLSTM(_MaskedRecurrent, nn.LSTM):  # pyright: ignore[reportIncompatibleMethodOverride]
    pass


class MaskedGRU(_MaskedRecurrent, nn.GRU):  # pyright: ignore[reportIncompatibleMethodOverride]
    pass


MASKED_FORMS: dict[type[nn.Module], type[Masked]] = {
    nn.Linear: MaskedLinear,
    nn.Conv1d: MaskedConv1d,
    nn.Conv2d: MaskedConv2d,
    nn.Conv3d: MaskedConv3d,
    nn.ConvTranspose1d: MaskedConvTranspose1d,
    nn.ConvTranspose2d: MaskedConvTranspose2d,
    nn.ConvTranspose3d: MaskedConvTranspose3d,
    nn.LSTM: MaskedLSTM,
    nn.GRU: MaskedGRU,
}
