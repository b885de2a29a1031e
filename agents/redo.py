"""Recycles dormant units (Sokar et al. 2023)."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from .activity import activity_of, dormant_units, sample_of, unit_layers
from .algorithms.agent import Agent
from .checks import Share, checked
from .masks.layers import mask_of, stored_weight
from .masks.pruning import temper_first_steps
from .networks import adapter
from .optimizers import move_state
from .schedules import Change, Sparsifying, Work, crosses, latest_rollout
from .surgery.chain import CONVOLUTIONS, hidden_layers, network_of
from .surgery.cuts import Cut, unit_places
from .surgery.narrowing import traced_cuts

_FRAMES = 4096
_RECYCLABLE = (nn.Linear, *CONVOLUTIONS)


@checked
@dataclass(frozen=True, kw_only=True)
class ReDo(Sparsifying):
    """Every `interval` until `end`, gives dormant units new inputs, and zeroes their outputs.

    A unit is dormant if its mean |output| on the latest rollout is at most `threshold` times its
    layer's. `layers` names those to watch, by default all hidden linear and convolutional ones.
    """

    threshold: Annotated[Share, Field(lt=1, description="a number in [0, 1), such as 0.1")] = 0.1
    interval: Share = 0.02
    end: Share = 0.8
    layers: Sequence[str] | None = None

    def prepare(self, agent: Agent) -> None:
        for role, model in zip(("actor", "critic"), self._models(agent), strict=False):
            self._watched(model, role, None)

    def is_due(self, before: float, now: float) -> bool:
        return before == 0 or self._recycles(before, now)

    def _recycles(self, before: float, now: float) -> bool:
        return now < self.end and crosses(self.interval, before, now)

    def apply(self, agent: Agent, before: float, now: float) -> Change | None:
        if (rollout := latest_rollout(agent)) is None:
            return None
        cuts, counts, work = [], {}, []
        for role, model in zip(("actor", "critic"), self._models(agent), strict=False):
            means = activity_of(model, steps := sample_of(model, rollout, _FRAMES)).means
            work.append(Work(model, steps.numel()))
            counts[key := f"{role}_recycled_units"] = 0
            for name, layer in self._watched(model, role, means).items():
                if before == 0:  # what can't be followed is refused now, and not in mid-run
                    _cuts(agent, model, name, torch.arange(len(means[name])) == 0)
                if self._recycles(before, now):
                    dormant = dormant_units(means[name], self.threshold) & _has_inputs(layer)
                    found = _cuts(agent, model, name, dormant.cpu())
                    if all(p.requires_grad for cut in found for p in _readers(cut)):
                        cuts += found
                        counts[key] += int(dormant.sum())
        recycle(cuts, agent.optimizers)
        return Change(counts, {}, work)

    def _watched(
        self, model: nn.Module, role: str, hidden: Container[str] | None
    ) -> dict[str, Any]:
        """Only a rollout shows which layers are `hidden`, as a model may have several heads."""
        known = {n: m for n, m in _candidates(model).items() if hidden is None or n in hidden}
        names = known if self.layers is None else self.layers
        if not names or {*names} - {*known}:
            raise ValueError(
                "ReDo's layers must be hidden linear or convolutional ones that are trained. "
                f"The {role} has {', '.join(known) or 'none'}"
            )
        return {name: known[name] for name in names}


@torch.no_grad()
def recycle(cuts: Sequence[Cut], optimizers: Sequence[Optimizer] = ()) -> None:
    """Renew the units that `cuts` would remove. The model computes what it would without them."""
    axes = [(units.layer, axis, ~keep) for units, keep in cuts for axis in units.axes]
    # Outputs come last, so that a weight between two such units is zero.
    for layer, (name, dim, reads), chosen in sorted(axes, key=lambda each: each[1].reads):
        weight = stored_weight(layer, name)
        if not isinstance(weight, nn.Parameter) or not (reads or isinstance(layer, _RECYCLABLE)):
            continue  # a norm keeps its gains and statistics
        mask = mask_of(layer, name)
        active = torch.ones_like(weight, dtype=torch.bool) if mask is None else mask
        reset = torch.zeros_like(active).index_fill_(dim, unit_places(chosen, weight, dim), True)
        fresh = torch.zeros_like(weight) if reads or weight.ndim == 1 else _drawn(weight, active)
        weight.copy_(torch.where(reset, fresh, weight))
        if weight.grad is not None:
            weight.grad.masked_fill_(reset, 0.0)
        move_state(optimizers, weight, weight, partial(Tensor.masked_fill, mask=reset, value=0.0))
        temper_first_steps(weight, active & ~reset, active & reset, optimizers)


def _drawn(weight: Tensor, active: Tensor) -> Tensor:
    """With `make_actor`'s variance: orthogonal at a gain of √2, scaled for the mask."""
    inputs = active.sum(tuple(range(1, weight.ndim)), keepdim=True).clamp(min=1)
    variance = 2 / max(len(weight), fan_in := math.prod(weight.shape[1:])) * fan_in / inputs
    return torch.randn_like(weight) * variance.sqrt() * active


def _candidates(model: nn.Module) -> dict[str, nn.Module]:
    """A memory is left alone, as new weights would undo its gates' time constants."""
    root = network_of(model) or model
    layers = [(name, m) for m, name in unit_layers(root).items() if isinstance(m, _RECYCLABLE)][:-1]
    return {
        name: layer
        for name, layer in layers
        if not getattr(layer, "transposed", False) and stored_weight(layer).requires_grad
    }


def _readers(cut: Cut) -> list[Tensor]:
    """A frozen one would stay zero."""
    return [stored_weight(cut.units.layer, axis.name) for axis in cut.units.axes if axis.reads]


def _has_inputs(layer: nn.Module) -> Tensor:
    """A unit that has none would be dormant again at once."""
    mask, weight = mask_of(layer), stored_weight(layer)
    return (
        weight.new_ones(len(weight), dtype=torch.bool) if mask is None else mask.flatten(1).any(1)
    )


def _cuts(agent: Agent, model: Any, name: str, dormant: Tensor) -> list[Cut]:
    """Where those units are written and read."""
    chain = hidden_layers(network) if (network := network_of(model)) else {}
    if name in chain:
        return chain[name].cuts(~dormant)
    if dormant.all():  # a trace needs one unit to stay
        first = torch.arange(len(dormant)) == 0
        parts = (first, ~first) if len(dormant) > 1 else ()
        return [cut for part in parts for cut in _cuts(agent, model, name, part)]
    if not dormant.any() or agent.latest is None:
        return []
    is_critic = model is agent.critic
    outputs = partial(adapter.value if is_critic else adapter.log_prob, model, agent.latest[:1])
    try:
        return traced_cuts(
            model, name, ~dormant, outputs, [agent.actor if is_critic else agent.critic]
        )
    except ValueError as error:
        raise ValueError(
            f"ReDo can't follow the units of {name!r}, so leave it out of `layers`: {error}"
        ) from error
