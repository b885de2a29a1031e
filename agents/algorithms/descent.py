"""Gradient steps, and what they report."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..delay.common import parameters_of


def gradient_step(
    optimizers: list[Optimizer],
    loss: Tensor,
    max_norm: float | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """Go down the gradient, and return its norm before clipping. NaN never reaches the weights.

    If `skip` holds true, no weight or moment moves. It is for optimisers that `can_skip`.
    """
    parameters = [p for optimizer in optimizers for p in parameters_of(optimizer)]
    for optimizer in optimizers:
        optimizer.zero_grad()
    if not any(p.requires_grad for p in parameters):  # such as a frozen critic's
        return loss.new_zeros(())
    loss.backward()
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    if max_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    # On a GPU, asking whether the norm is finite would cost more than always cleaning.
    if not (norm.is_cpu and math.isfinite(norm)):
        is_broken = ~norm.isfinite()
        for gradient in gradients:
            gradient.masked_fill_(is_broken, 0.0)
    for optimizer in optimizers:
        if skip is None:
            optimizer.step()
        else:
            vars(optimizer)["found_inf"] = skip.float()
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["found_inf"]
    return norm


def can_skip(optimizers: list[Optimizer]) -> bool:
    """Whether a flag on the device can hold back their steps, as a gradient scaler's does."""
    return all(getattr(each, "_step_supports_amp_scaling", False) for each in optimizers)


def means(records: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each figure's mean over the records that have it."""
    names = dict.fromkeys(name for record in records for name in record)
    return {n: torch.stack([r[n] for r in records if n in r]).float().mean() for n in names}


def means_until_stopped(
    records: Sequence[Mapping[str, Tensor]], stops: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The figures of a loop that left at the first of `stops`: after the loss, before the step."""
    stepped, found = ~torch.stack(list(stops)), {}
    reached = torch.cat([stepped.new_ones(1), stepped[:-1]])
    for name in dict.fromkeys(name for record in records for name in record):
        flags = (stepped if name == "grad_norm" else reached).unbind()
        pairs = [(r[name], flag) for r, flag in zip(records, flags, strict=True) if name in r]
        values, counted = map(torch.stack, zip(*pairs, strict=True))
        found[name] = torch.where(counted, values.float(), 0.0).sum() / counted.sum().clamp(min=1)
    return found | {"gradient_steps": stepped.sum().float()}
