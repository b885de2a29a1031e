"""The copy of a step that is traced: frozen, in float32, and without what masks have cut off."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn

from ...agents.backends.check import Declined
from ...agents.backends.guards import require_built_in
from ...agents.masks.layers import Masked, mask_of, stored_weight
from ...agents.networks.network import Network
from ...agents.networks.normalizer import Normalizer
from ...agents.surgery.compaction import compact_network, drop_unread_inputs
from ..policy_step import PolicyStep


@torch.no_grad()
def slim_copy(step: PolicyStep) -> nn.Module:
    """It takes and gives what `step` does, so a memory keeps all its units."""
    step = copy.deepcopy(step)
    # A hook may rely on a layer's width, and a weight that layers share can't be cut.
    with suppress(Declined, ValueError):
        require_built_in(step.actor, "actor", any_layers=True)
        _shrink(step.actor.network)
    for parent in list(step.modules()):
        if isinstance(parent, Masked):
            _fold_masks(parent)
        for name, child in list(parent.named_children()):
            if isinstance(child, Normalizer):
                setattr(parent, name, _FixedScale(child))
    return step.float().requires_grad_(False)  # many runtimes lack float64


def _shrink(network: Network) -> None:
    compact_network(network, keep_state=True)
    if (read := drop_unread_inputs(network)) is not None:
        scale = [] if network.normalizer is None else [_FixedScale(network.normalizer, read)]
        network.normalizer = nn.Sequential(_Select(read), *scale)  # pyright: ignore[reportAttributeAccessIssue]


def _fold_masks(layer: Masked) -> None:
    for name in layer._parameters:
        if (mask := mask_of(layer, name)) is not None:
            stored_weight(layer, name).masked_fill_(~mask, 0.0)
            delattr(layer, f"{name}_mask")
    layer.pair_masks()


class _Select(nn.Module):
    def __init__(self, columns: Tensor) -> None:
        super().__init__()
        self.columns = nn.Buffer(columns)

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1).index_select(1, self.columns)


class _FixedScale(nn.Module):
    """A normaliser whose mean is the sum of two float32 numbers, so that no digit is lost."""

    def __init__(self, normalizer: Normalizer, columns: Tensor | None = None) -> None:
        super().__init__()
        mean, gain = normalizer.mean, normalizer.gain()
        if columns is not None:
            mean, gain = mean.flatten()[columns], gain.flatten()[columns]
        self.limit, coarse = normalizer.LIMIT, mean.float()
        self.coarse, self.fine = nn.Buffer(coarse), nn.Buffer((mean - coarse).float())
        self.gain = nn.Buffer(gain.float())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.coarse - self.fine) * self.gain).clamp(-self.limit, self.limit)
