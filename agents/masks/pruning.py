"""Rules that change the masks of any masked model: pruning by magnitude, and rewiring."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .allocation import active_counts, counts_within
from .apply import apply_masks, pruned_parameters, set_mask, share_masks
from .layers import MaskedWeight, masked_weights
from .paths import Masks, largest, reconnected
from .weights import maskable_weights

Scope = Literal["erk", "uniform", "global"]
PROBES = 32  # of `sensitivities`, which leaves an error of about 12% in each entry


def cubic_sparsity(final: float, progress: float) -> float:
    """s = s_f − s_f (1 − p)³ (Zhu and Gupta 2017)."""
    return final * (1 - (1 - min(max(progress, 0.0), 1.0)) ** 3)


def cosine_fraction(initial: float, progress: float) -> float:
    """(α/2)(1 + cos πp) (Evci et al. 2020)."""
    return initial / 2 * (1 + math.cos(math.pi * progress))


def prunable(model: nn.Module) -> list[MaskedWeight]:
    """The model's weight matrices with their masks. Those that have none get a full one."""
    if pruned_parameters(model):
        apply_masks(model)
    share_masks(model)
    weights, masked = maskable_weights(model), {t.weight: t for t in masked_weights(model)}
    if bare := {path: 1 for path, weight in weights.items() if weight not in masked}:
        masked = {t.weight: t for t in masked_weights(apply_masks(model, bare))}
    return [masked[weight] for weight in weights.values()]


@torch.no_grad()
def prune_by_magnitude(
    model: nn.Module,
    sparsity: float,
    scope: Scope,
    optimizers: Sequence[Optimizer] = (),
    final: float | None = None,
    scales: Mapping[Tensor, Tensor] | None = None,
    keep_paths: bool = False,
) -> int:
    """Mask the smallest active weights until `sparsity` is reached, and return how many went.

    With `scales`, each weight is ranked by its size times its scale. No weight comes back, so
    rounding must never take a layer below its count at `final`. With `keep_paths`, the last path to
    an output stays, and larger weights go instead.
    """
    targets = prunable(model)
    sizes = [target.mask.numel() for target in targets]
    scores = [t.weight.abs() * (1 if scales is None else scales[t.weight]) for t in targets]
    if scope == "global":
        together = torch.cat([score.flatten() for score in scores])
        among = torch.cat([target.mask.flatten() for target in targets])
        masks = largest(together, round((1 - sparsity) * sum(sizes)), among).split(sizes)
    else:
        shapes = [target.mask.shape for target in targets]
        counts = active_counts(shapes, sparsity, scope)
        floors = counts if final is None else active_counts(shapes, final, scope)
        counts = counts_within(list(map(max, counts, floors)), [int(t.mask.sum()) for t in targets])
        masks = list(map(largest, scores, counts, [target.mask for target in targets]))
    old: Masks = {target.weight: target.mask for target in targets}
    new = {weight: mask.view_as(weight) for weight, mask in zip(old, masks, strict=True)}
    if keep_paths:
        new = reconnected(model, new, old, dict(zip(old, scores, strict=True)))
    removed = 0
    for target in targets:
        if gone := int(target.mask.sum() - new[target.weight].sum()):
            set_mask(target, new[target.weight], optimizers)
            removed += gone
    return removed


@torch.no_grad()
def rewire(
    model: nn.Module,
    fraction: float,
    growth_score: Callable[[Tensor], Tensor],
    optimizers: Sequence[Optimizer] = (),
) -> int:
    """In each layer, drop the smallest `fraction` of the active weights and grow as many.

    New weights start at zero, in the inactive places where `growth_score(weight)` is highest.
    The last path to an output stays. Returns how many moved.
    """
    targets, new, allowed, scores = prunable(model), {}, {}, {}
    for target in targets:
        weight, mask, active = target.weight, target.mask, int(target.mask.sum())
        new[weight], scores[weight] = mask, weight.abs() * mask
        count = min(round(fraction * active), mask.numel() - active)
        if count and weight.requires_grad:  # a weight grown in a frozen layer would stay zero
            grown = largest(growth_score(weight).nan_to_num(0.0), count, ~mask)
            new[weight] = largest(scores[weight], active - count, mask) | grown
        allowed[weight] = mask | new[weight]
    new, moved = reconnected(model, new, allowed, scores, borrow=False), 0
    for target in targets:
        kept, grown = new[target.weight] & target.mask, new[target.weight] & ~target.mask
        if count := int(grown.sum()):
            set_mask(target, kept | grown, optimizers)
            temper_first_steps(target.weight, kept, grown, optimizers)
            moved += count
    return moved


def dense_gradients(model: nn.Module, loss: Callable[[], Tensor]) -> dict[Tensor, Tensor]:
    """The gradient that each weight would have if it were active, which a mask hides."""
    targets = [target for target in prunable(model) if target.weight.requires_grad]
    masks = [target.mask.clone() for target in targets]
    try:
        with torch.no_grad():
            for target in targets:
                target.weight.masked_fill_(~target.mask, 0.0)
                target.write(torch.ones_like(target.mask))
        weights = [target.weight for target in targets]
        with torch.enable_grad():
            found = torch.autograd.grad(loss(), weights, materialize_grads=True)
        return dict(zip(weights, found, strict=True))
    finally:
        for target, mask in zip(targets, masks, strict=True):
            target.write(mask)


def sensitivities(model: nn.Module, run: Callable[[], Tensor]) -> dict[Tensor, Tensor]:
    """For each weight w, √mean((∂yᵢ/∂w)²) over the entries of y = `run()`.

    If y holds log-probabilities of the model's own samples, that is the root of the Fisher
    matrix's diagonal, and zeroing w costs a KL of about ½ (w × sensitivity)² (LeCun et al. 1990).
    One backward pass with random signs on y estimates every square without bias.
    """
    weights = [target.weight for target in prunable(model)]
    frozen = [weight for weight in weights if not weight.requires_grad]
    squares = [torch.zeros_like(weight) for weight in weights]
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        with torch.enable_grad():
            y = run()
        for _ in range(PROBES):
            signs = torch.randn_like(y).sign()
            slopes = torch.autograd.grad(
                y, weights, signs, retain_graph=True, materialize_grads=True
            )
            torch._foreach_addcmul_(squares, slopes, slopes, 1 / (PROBES * y.numel()))
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
    return {weight: square.sqrt() for weight, square in zip(weights, squares, strict=True)}


def temper_first_steps(
    weight: Tensor, kept: Tensor, grown: Tensor, optimizers: Iterable[Optimizer]
) -> None:
    """Start Adam's second moment of new weights at the layer's mean.

    From zero, with the old step count, their first steps would be 3 to 6 times the learning rate.
    """
    for optimizer in optimizers:
        second = optimizer.state.get(weight, {}).get("exp_avg_sq")
        if second is not None and kept.any():
            second[grown] = second[kept].mean()
