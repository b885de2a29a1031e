"""How many weights each layer keeps, and which. Sparsity counts weights, not biases."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from ..checks import Share, checked
from .apply import maskable_weights
from .layers import masked_weights

Allocation = Literal["erk", "uniform"]
Shapes = Sequence[Sequence[int]]
Sparsity = Annotated[Share, Field(lt=1, description="a number in [0, 1), such as 0.9")]


def erk_densities(shapes: Shapes, sparsity: float) -> list[float]:
    """Erdős–Rényi-Kernel (Evci et al. 2020): density = ε × (sum of dimensions) / size.

    A layer that would pass 1 is made dense, and ε is solved again for the others.
    """
    sizes = [math.prod(shape) for shape in shapes]
    densities, budget = [1.0] * len(shapes), (1 - sparsity) * sum(sizes)
    waiting = sorted(range(len(shapes)), key=lambda i: -sum(shapes[i]) / sizes[i])
    for position, layer in enumerate(waiting):
        scale = budget / sum(sum(shapes[i]) for i in waiting[position:])
        densities[layer] = min(1.0, scale * sum(shapes[layer]) / sizes[layer])
        budget -= densities[layer] * sizes[layer]
    return densities


@checked
def active_counts(shapes: Shapes, sparsity: Sparsity, allocation: Allocation) -> list[int]:
    """The active weights of each layer. They add up to exactly round((1 − sparsity) × total)."""
    sizes, sparsity = [math.prod(shape) for shape in shapes], float(sparsity)
    even = [1 - sparsity] * len(sizes)
    densities = erk_densities(shapes, sparsity) if allocation == "erk" else even
    exact = [density * size for density, size in zip(densities, sizes, strict=True)]
    counts = [math.floor(value) for value in exact]
    unfilled = [i for i in range(len(sizes)) if counts[i] < sizes[i]]
    # Rounding up goes first to layers that would be left with nothing.
    unfilled.sort(key=lambda i: (counts[i] > 0, counts[i] - exact[i]))
    for layer in unfilled[: round((1 - sparsity) * sum(sizes)) - sum(counts)]:
        counts[layer] += 1
    return counts


def largest(scores: Tensor, count: int, among: Tensor) -> Tensor:
    """A mask of the `count` highest scores within `among`. Ties never reach outside it."""
    ranked = torch.where(among, scores, -math.inf).flatten().topk(count, sorted=False).indices
    chosen = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    return chosen.index_fill_(0, ranked, True).view(scores.shape) & among


def random_masks(model: nn.Module, sparsity: float, allocation: Allocation) -> dict[str, Tensor]:
    weights = maskable_weights(model)
    counts = active_counts([weight.shape for weight in weights.values()], sparsity, allocation)
    return {
        path: largest(torch.rand_like(weight), count, torch.ones_like(weight, dtype=torch.bool))
        for (path, weight), count in zip(weights.items(), counts, strict=True)
    }


@torch.no_grad()
def rescale_to_fan_in(model: nn.Module) -> None:
    """Give each unit the input variance that it had before it was masked."""
    for _, weight, mask in masked_weights(model):
        if weight.ndim > 1:
            active = mask.flatten(1).sum(1).clamp(min=1)
            weight.flatten(1).mul_((mask[0].numel() / active).sqrt().unsqueeze(1))
