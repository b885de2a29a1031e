"""Chooses the weakest units of a layer in any model, and finds by tracing what goes with them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..masks.layers import masked_weight
from ..seam import PlainCode, using
from .chain import CONVOLUTIONS, hidden_sizes, network_of
from .cuts import Cut, check_cuts, keep_mask
from .layer_specs import LayerSpec
from .plan import plan_cuts, traceable_spec

Importance = Literal["magnitude", "activation"]


def layer_widths(model: nn.Module, names: Sequence[str] | None, count: int) -> dict[str, int]:
    """By default, of a built-in chain if it has `count` hidden layers, or else of all of them."""
    network = network_of(model)
    chain = hidden_sizes(network) if network else {}
    if names is None and network and len(chain) == count:
        return chain
    if names is None:
        kinds, layers = (nn.Linear, *CONVOLUTIONS), (network or model).named_modules()
        names = [name for name, layer in layers if name in chain or isinstance(layer, kinds)][:-1]
    return {name: chain.get(name) or _spec(network or model, name).outputs.size for name in names}


def _spec(model: nn.Module, name: str) -> LayerSpec:
    spec = traceable_spec(model, name)
    if spec.recurrent:
        raise ValueError(f"{name!r} can't lose units in training, as the env holds its state")
    return spec


def weakest_units(
    model: nn.Module,
    name: str,
    count: int,
    outputs: Callable[[], Tensor],
    by: Importance,
    others: Sequence[nn.Module] = (),
) -> list[Cut]:
    """The cuts that take `count` units from the layer `name`. `outputs` runs the model.

    None of the modules that would shrink may also be part of `others`.
    """
    spec = _spec(network_of(model) or model, name)
    with using(PlainCode()):
        scores = _incoming_norms(spec) if by == "magnitude" else _effects(spec, outputs)
    keep = keep_mask(scores.topk(count, largest=False).indices, len(scores), name)
    return traced_cuts(model, name, keep, outputs, others)


def traced_cuts(
    model: nn.Module,
    name: str,
    keep: Tensor,
    outputs: Callable[[], Tensor],
    others: Sequence[nn.Module] = (),
) -> list[Cut]:
    """The cuts that leave the layer `name` with the units in `keep`."""
    spec = _spec(network_of(model) or model, name)
    with using(PlainCode()):
        cuts = plan_cuts(_Call(network_of(model) or model, outputs), (), Cut(spec.outputs, keep))
    shared = {module for other in others for module in other.modules()}
    if any(units.layer in shared for units, _ in cuts):
        raise ValueError(f"{name!r} can't lose units, as the actor and the critic share them")
    check_cuts(nn.ModuleDict({"model": model, "other": nn.ModuleList(others)}), cuts, ())
    return cuts


@torch.no_grad()
def _incoming_norms(spec: LayerSpec) -> Tensor:
    name, dim, _ = spec.outputs.axes[0]
    weight = masked_weight(spec.outputs.layer, name)
    return weight.movedim(dim, 0).reshape(spec.outputs.size, -1).norm(dim=1)


def _effects(spec: LayerSpec, outputs: Callable[[], Tensor]) -> Tensor:
    """Σ (a ∂y/∂a)² over each unit's values a: to first order, what silencing it would change."""
    values: list[Tensor] = []

    def note(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        values.append(output.requires_grad_())
        return output.clone()  # an activation may work in place

    with spec.outputs.layer.register_forward_hook(note), torch.enable_grad():
        total = outputs().sum()
    scores = total.new_zeros(spec.outputs.size).detach()
    slopes = torch.autograd.grad(total, values, materialize_grads=True) if values else ()
    for value, slope in zip(values, slopes, strict=True):
        scores += (value.detach() * slope).movedim(spec.unit_dim, 0).flatten(1).square().sum(1)
    return scores


class _Call(nn.Module):
    """The parts of a model under their own names, run by a function."""

    def __init__(self, model: nn.Module, outputs: Callable[[], Tensor]) -> None:
        super().__init__()
        self._modules.update(model._modules)
        self._parameters.update(model._parameters)
        self.forward = outputs
