"""Keeps a path of active weights from a model's inputs to each of its outputs.

Paths are followed through the last run of layers whose sizes fit one another. Whatever comes
before that run is taken to reach all of its inputs.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from .layers import masked_weights, stored_weight

Masks = dict[Tensor, Tensor]
"""By weight. One that is left out is dense."""

ACTIVATIONS = (nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Identity)
_UNITWISE = (*ACTIVATIONS, nn.Flatten, nn.Dropout)


class _Link(NamedTuple):
    """A weight as [gate, output, input, position]. A flattened channel has several positions."""

    weight: Tensor
    gates: int
    inputs: int
    recurrent: Tensor | None = None

    @property
    def outputs(self) -> int:
        return len(self.weight) // self.gates

    def edges(self, values: Tensor) -> Tensor:
        return values.reshape(self.gates, self.outputs, self.inputs, -1)


def unreached_outputs(model: nn.Module) -> list[int]:
    """The outputs that certainly have no path from the inputs."""
    chain = _chain(model, certain=True)
    masks: Masks = {target.weight: target.mask for target in masked_weights(model)}
    return (~_reached(chain, masks)[-1]).nonzero()[:, 0].tolist() if chain else []


def unreached_caution(model: nn.Module, whose: str = "the") -> str | None:
    outputs = unreached_outputs(model)
    caution = (
        f"{whose} masks leave no path from the observation to the outputs {outputs}, which can't "
        "respond to it. Lower the sparsity, or widen the layers"
    )
    return caution if outputs else None


def reconnected(
    model: nn.Module, masks: Masks, allowed: Masks, scores: Masks, *, borrow: bool = True
) -> Masks:
    """`masks`, with as many weights, and with paths to the outputs that had none if possible.

    Paths are made of `allowed` weights, and the lowest `scores` make room for them. With `borrow`,
    a layer that has too few weights for its paths takes them from the others.
    """
    chain = _chain(model, certain=False)
    if not chain or (reached := _reached(chain, masks))[-1].all():
        return masks
    for narrow in (False, True):
        paths = _paths(chain, masks, allowed, scores, reached, narrow)
        found = _with_paths(masks, paths, scores, borrow)
        if found is not None and _reached(chain, found)[-1].sum() > reached[-1].sum():
            return found
    return masks


def _paths(
    chain: list[_Link], masks: Masks, allowed: Masks, scores: Masks, reached: list[Tensor],
    narrow: bool,
) -> Masks:  # fmt: skip
    """One path to each output, chosen backwards. With `narrow`, they merge as soon as they can."""
    possible = _reached([link._replace(recurrent=None) for link in chain], allowed)
    needed, paths = possible[-1], {}
    for depth, link in reversed(list(enumerate(chain))):
        room = int(_mask(masks, chain[depth - 1].weight).sum()) if depth else math.inf
        usable = link.edges(_mask(allowed, link.weight)) & possible[depth][:, None]
        score = scores.get(link.weight, torch.zeros_like(link.weight)).double()
        score = link.edges(score / (score.max() + 1) + _mask(masks, link.weight))
        score = score + 2 * reached[depth][:, None]
        chosen, senders = torch.zeros_like(usable), torch.zeros_like(possible[depth])
        for unit in needed.nonzero()[:, 0].tolist():
            merges = (narrow and depth > 0) or senders.sum() >= room
            ranks = torch.where(usable[:, unit], score[:, unit] + 4 * merges * senders[:, None], -1)
            gate, sender, position = torch.unravel_index(ranks.argmax(), ranks.shape)
            chosen[gate, unit, sender, position] = senders[sender] = True
        paths[link.weight] = chosen.view(link.weight.shape) | paths.get(link.weight, False)
        needed = senders
    return paths


def _with_paths(masks: Masks, paths: Masks, scores: Masks, borrow: bool) -> Masks | None:
    """None if the paths take more weights than there are."""
    needed = {weight: paths.get(weight, mask & False) for weight, mask in masks.items()}
    spare = {weight: int(mask.sum() - needed[weight].sum()) for weight, mask in masks.items()}
    if sum(spare.values()) < 0 or (min(spare.values()) < 0 and not borrow):
        return None
    for weight in masks:
        while spare[weight] < 0:
            spare[max(spare, key=spare.__getitem__)] -= 1
            spare[weight] += 1
    return {w: needed[w] | largest(scores[w], spare[w], masks[w] & ~needed[w]) for w in masks}


def largest(scores: Tensor, count: int, among: Tensor) -> Tensor:
    """A mask of the `count` highest scores within `among`. Ties never reach outside it."""
    ranked = torch.where(among, scores, -math.inf).flatten().topk(count, sorted=False).indices
    chosen = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    return chosen.index_fill_(0, ranked, True).view(scores.shape) & among


def _reached(chain: list[_Link], masks: Masks) -> list[Tensor]:
    """The units that have a path from the inputs, before each link and after the last."""
    found = [chain[0].weight.new_ones(chain[0].inputs, dtype=torch.bool)]
    for link in chain:
        joined = link.edges(_mask(masks, link.weight)).any(3).any(0)
        units = (joined & found[-1]).any(1)
        if link.recurrent is not None:
            joined = _mask(masks, link.recurrent).reshape(link.gates, len(units), -1).any(0)
            while not (wider := units | (joined & units).any(1)).equal(units):
                units = wider
        found.append(units)
    return found


def _mask(masks: Mapping[Tensor, Tensor], weight: Tensor) -> Tensor:
    return masks[weight] if weight in masks else torch.ones_like(weight, dtype=torch.bool)


def _chain(model: nn.Module, certain: bool) -> list[_Link]:
    """Unless it must be `certain`, layers that fit are taken to run in the order they are held."""
    chain: list[_Link] = []
    for layer in reversed(list(_leaves(model, certain))):
        links = _links(layer)
        if not links:
            has_weights = any(p.ndim > 1 for p in layer.parameters())
            if has_weights or (chain and certain and type(layer) not in _UNITWISE):
                break
            continue
        if chain:
            size, first = links[-1].outputs, chain[0]
            is_flattened = isinstance(layer, _ConvNd) and first.weight.ndim == 2
            if first.inputs % size or (first.inputs != size and not is_flattened):
                break
            chain[0] = first._replace(inputs=size)
        chain = links + chain
    return chain


def _leaves(module: nn.Module, certain: bool) -> Iterator[nn.Module]:
    """With `certain`, only modules that are known to run their parts in order are opened."""
    home = type(module).__module__
    is_known = isinstance(module, nn.Sequential | nn.ModuleList | TensorDictModuleBase)
    is_known = is_known and home.startswith(("torch", "tensordict"))
    children = list(module.children())
    is_ours = home.endswith(("agents.networks.modules", "agents.networks.network"))
    if children and not _links(module) and (is_known or is_ours or not certain):
        for child in children:
            yield from _leaves(child, certain)
    else:
        yield module


def _links(layer: nn.Module) -> list[_Link]:
    weights = {name: p for name, p in layer._parameters.items() if p is not None and p.ndim > 1}
    is_plain = isinstance(layer, _ConvNd) and layer.groups == 1 and not layer.transposed
    if (is_plain or isinstance(layer, nn.Linear)) and list(weights) == ["weight"]:
        return [_Link(stored_weight(layer), 1, weights["weight"].shape[1])]
    links, size = [], getattr(layer, "hidden_size", None)
    for name, weight in weights.items():
        if size and name.startswith("weight_ih") and not name.endswith("_reverse"):
            recurrent = weights.get(name.replace("_ih", "_hh"))
            links.append(_Link(weight, len(weight) // size, weight.shape[1], recurrent))
    return links if sum(1 + (k.recurrent is not None) for k in links) == len(weights) else []
