"""A linear layer that stores its edges alone."""

from typing import Any

import torch
from torch import Tensor, nn

from .sparse_autograd import indexed_linear, is_traced, sparse_linear
from .sparse_choice import cached_pattern, is_readable
from .sparse_pattern import Pattern


class SparseLinear(nn.Module):
    """A linear layer in which edge e joins input `inputs[e]` to output `outputs[e]`.

    The parameter `values` holds one weight for each edge, in the order given; edges sorted by
    output and then input run fastest. No dense matrix is ever made. Without `values`, weights start
    as those of `nn.Linear` do, but scaled by each output's own number of edges. Biases start at
    zero. The buffer `edges` is [outputs, inputs].
    """

    edges: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        inputs: Any,
        outputs: Any,
        values: Any = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if min(in_features, out_features) < 1:
            raise ValueError(f"a layer can't have {in_features} inputs and {out_features} outputs")
        self.in_features, self.out_features = in_features, out_features
        outputs, inputs = _as_units(outputs, "outputs"), _as_units(inputs, "inputs")
        pattern = Pattern(outputs, inputs, (out_features, in_features))
        self.register_buffer("edges", torch.stack([outputs, inputs]).int())
        self.values = nn.Parameter(_initial_values(pattern, values))
        self.bias = nn.Parameter(self.values.new_zeros(out_features)) if bias else None

    @property
    def pattern(self) -> Pattern:
        """The pattern of `edges` as they are now. Each look reads them all."""
        shape = self.out_features, self.in_features
        return cached_pattern(self, self.edges, lambda edges: Pattern(edges[0], edges[1], shape))

    def forward(self, input: Tensor) -> Tensor:
        if is_traced(input) or not is_readable(self.edges):
            outputs, inputs = self.edges[0].long(), self.edges[1].long()
            return indexed_linear(outputs, inputs, self.out_features, self.values, input, self.bias)
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(self.values.dtype)
        return sparse_linear(self.pattern, self.values, input, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"edges={len(self.values)}, bias={self.bias is not None}"
        )


def _as_units(units: Any, name: str) -> Tensor:
    units = torch.as_tensor(units)
    fractional = units.is_floating_point() or units.dtype is torch.bool
    if units.ndim != 1 or (fractional and len(units)):
        raise ValueError(
            f"{name} should be a list of integers, one for each edge, "
            f"not {units.dtype} of shape {tuple(units.shape)}"
        )
    return units.long()


def _initial_values(pattern: Pattern, values: Any) -> Tensor:
    outputs = pattern.outputs
    if values is None:
        fan_in = outputs.bincount()[outputs]
        return torch.empty(pattern.edges, device=outputs.device).uniform_(-1, 1) * fan_in.rsqrt()
    values = torch.as_tensor(values).detach()
    if values.shape != outputs.shape:
        raise ValueError(f"{pattern.edges} edges can't take values of shape {tuple(values.shape)}")
    if not values.isfinite().all():
        raise ValueError("the values must be finite")
    return values.to(outputs.device, torch.get_default_dtype(), copy=True)
