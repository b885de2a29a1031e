"""Any small actor or critic, built in or a user's own, in the one form that the kernels take."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor

from ...masks.layers import MaskedLinear, mask_of, stored_weight
from ...networks.cells import CELLS
from ...networks.inputs import Entry
from ...networks.modules import VALUE_KEY, Actor, Critic
from ...networks.network import AppendLogStd, Network
from ...networks.normalizer import Normalizer
from .. import guards
from ..check import Declined, shapes
from ..rule import rule_of
from ..snapshot import remembered
from ..symbolic import Map, Rows, Unreadable, call
from .branches import Branch, branches_of
from .chain import LINEAR, RELU, TANH, Link
from .family import Family, family_of
from .launch import compiled_for

LARGEST = 256 * 256  # weights; on large minibatches, torch does as well from here on
_WIDEST = 2**19  # weights of the layer that follows convolutions
_ACTIVATIONS = {None: LINEAR, "tanh": TANH, "relu": RELU}
_Made = TypeVar("_Made")


@dataclass(frozen=True, eq=False)
class Layout:
    """Entries, perhaps convolutions or a memory, one chain, and perhaps a tail beside its outputs.

    After `maps`, the outputs are a value, logits, or [means, log σ].
    """

    entries: tuple[Entry, ...]
    normalizer: Normalizer | None
    memory: list[tuple[Tensor, Tensor | None]]  # each layer's weights, with their masks
    links: list[Link]
    tail: list[Tensor]
    maps: tuple[Map, ...] = ()  # one for each equal part of the outputs
    family: Family | None = None  # of an actor
    origin: Hashable = None  # the kinds of a user's modules
    branches: tuple[Branch, ...] = ()  # if there are convolutions
    cell: Any = None  # the class of the memory
    _made: dict[Any, Any] = field(default_factory=dict, init=False)

    def made(self, make: Callable[["Layout"], _Made]) -> _Made:
        """`make(self)`, once. A layout lasts until something in its model is replaced."""
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]

    @property
    def key(self) -> Hashable:
        return (self._key, rule_of(self.cell)) if self.cell else self._key

    @cached_property
    def _key(self) -> Hashable:
        chain = [(link.shape, len(link.weights), link.activation) for link in self.links]
        front = [weight.shape for weight, _ in self.memory] + [b.key for b in self.branches]
        maps = [tuple(name for name, _ in each) for each in self.maps]
        family = self.family and self.family.key
        return *front, self.cell, *chain, *maps, len(self.tail), self.entries, family, self.origin


def layout_of(model: Any, role: str, steps: Any) -> Layout:
    """`steps` is a TensorDict that holds the model's inputs. A built-in one needs none."""
    try:
        if type(model) in (Actor, Critic):
            return remembered(model, _own_layout)
        return _users_layout(model, role, steps)
    except Unreadable as error:
        raise guards.declined(model, role, error.module, str(error)) from None


def _own_layout(model: Actor | Critic) -> Layout:
    guards.require_frame(model, "actor" if (is_actor := type(model) is Actor) else "critic")
    family = family_of(model) if is_actor else None
    return replace(network_layout(model.network), family=family)


def network_layout(network: Network) -> Layout:
    """It raises `Unreadable` for a layer that a user has changed or added."""
    if guards.has_images(network):
        return _image_layout(network)
    layers: list[Any] = list(network.layers)
    memory, kind = [], None
    if len(network.observation_shape) > 1:
        raise Declined
    x = Rows(network.entries, range(*network.observation_shape))
    x = x if network.normalizer is None else call(network.normalizer, x)
    normalizer = x.normalizer
    if type(cell := layers[0]) in CELLS.values() and _is_plain(cell, kind := type(cell)):
        names = [name for depth in range(cell.num_layers) for name in cell.parameter_names(depth)]
        memory = [(stored_weight(cell, name), mask_of(cell, name)) for name in names]
        if memory[0][0].shape[1] != len(x.columns):
            raise Declined
        x = Rows((Entry("memory", (cell.hidden_size,)),), range(cell.hidden_size))
    layout = _chain_layout(layers[bool(memory) :], x)
    return replace(layout, entries=network.entries, normalizer=normalizer, memory=memory, cell=kind)


def _image_layout(network: Network) -> Layout:
    branches, layers = branches_of(network)
    size = sum(branch.sizes[-1] for branch in branches)
    layout = _chain_layout(layers, Rows((Entry("features", (size,)),), range(size)), _WIDEST)
    if layout.links[0].activation == LINEAR:
        raise Declined
    normalizer = network.normalizer
    return replace(layout, entries=network.entries, normalizer=normalizer, branches=branches)


def _chain_layout(layers: list[Any], x: Rows, widest: int = LARGEST) -> Layout:
    """Of a built-in network's last layers, which take `x`."""
    normalizer, has_tail = x.normalizer, layers and _is_plain(layers[-1], AppendLogStd)
    tail = [layers.pop().log_std] if has_tail else []
    for layer in layers:
        if type(layer) in CELLS.values():
            raise Declined
        x = call(layer, x)
    if not isinstance(x, Rows) or x.normalizer not in (None, normalizer):
        raise Declined
    return _joined(x, *(Rows(each, range(len(each))) for each in tail), widest=widest)


def _is_plain(layer: Any, kind: type) -> bool:
    if isinstance(layer, kind) and (change := guards.alteration(layer, (kind,))):
        raise Unreadable(change, layer)
    return isinstance(layer, kind)


def _users_layout(model: Any, role: str, steps: Any) -> Layout:
    if not all(map(compiled_for, model.parameters())):
        raise Declined
    written = _Entries(steps)
    if role == "critic":
        _write(model, written)
        return replace(_joined(written[VALUE_KEY]), origin=shapes(model))
    guards.require_stock_actor(model)
    _write(model._det_part, written)
    family, sampler = family_of(model), model[-1]
    if family.mask_key in written:
        raise Unreadable("makes its own mask")
    given = dict(zip(sampler.dist_keys, sampler.in_keys, strict=True))
    if family.is_real:
        layout = _joined(written[given["loc"]], _logarithm(written[given["scale"]]))
    else:
        layout = _joined(written[given["logits"]])
    return replace(layout, family=family, origin=shapes(model))


class _Entries(dict[Any, Rows]):
    """What modules have written, and behind that the env's entries."""

    def __init__(self, steps: Any) -> None:
        self._steps = steps

    def __missing__(self, key: Any) -> Rows:
        value = self._steps.get(key, None)
        is_vector = isinstance(value, Tensor) and value.ndim == self._steps.ndim + 1
        if not (is_vector and compiled_for(value)):
            raise Unreadable(f"reads {key!r}, which is not a float32 vector")
        return Rows((Entry(key, (value.shape[-1],)),), range(value.shape[-1]))


def _write(module: Any, written: _Entries) -> None:
    """Run a TensorDict module on symbols."""
    kind, settings = type(module), vars(module)
    if change := guards.alteration(module, (kind,)):
        raise Unreadable(change, module)
    if kind.forward not in (TensorDictModule.forward, TensorDictSequential.forward):
        raise Unreadable(f"is a {kind.__name__}", module)
    options = ("_kwargs", "method", "method_kwargs", "_select_before_return")
    if any(map(settings.get, options)) or settings.get("inplace") not in (None, True):
        raise Unreadable("has an option that the kernels lack", module)
    if kind.forward is TensorDictSequential.forward:
        for part in module._module_iter():
            _write(part, written)
        return
    if not isinstance(module.module, torch.nn.Module):
        raise Unreadable("wraps a function", module)
    found = call(module.module, *(written[key] for key in module.in_keys))
    found = found if type(found) is tuple else (found,)
    if [type(each) for each in found] != [Rows] * len(module.out_keys):
        raise Unreadable("does not give one tensor for each of its out_keys", module)
    written.update(zip(module.out_keys, found, strict=True))


def _logarithm(x: Rows) -> Rows:
    is_exp = x.map[-1:] == (("exp", 0.0),)
    return replace(x, map=x.map[:-1]) if is_exp else x.then("log")


def _joined(first: Rows, second: Any = None, widest: int = LARGEST) -> Layout:
    """The layout whose outputs are `first`, and `second` beside it. `widest` limits layer 0."""
    if isinstance(first.source, Tensor) or not first.layers:
        raise Unreadable("has no linear layer")
    groups, tail, width = [[layer] for _, layer in first.layers], [], len(first.columns)
    if second is None or isinstance(second.source, Tensor):
        fits, tail = first.is_whole, [] if second is None else [second.source]
    elif _trunk(first) != _trunk(second):
        fits = False
    elif (last := second.layers[-1][1]) is groups[-1][0]:  # halves of one layer's outputs
        fits = [*first.columns, *second.columns] == [*range(len(last.bias))]
    else:
        fits = first.is_whole and second.is_whole
        groups[-1].append(last)
    parts = [first] if second is None else [first, second]
    if not fits or any(each.columns != range(n := each.columns[0], n + width) for each in parts):
        raise Unreadable("gives outputs that are not those of one chain of layers")
    if not all(compiled_for(each) and each.numel() == width for each in tail):
        raise Declined
    following = [_ACTIVATIONS[name] for name, _ in first.layers[1:]]
    links = [_link(*each) for each in zip(groups, [*following, LINEAR], strict=True)]
    if not all(0 < math.prod(k.shape) <= (LARGEST if n else widest) for n, k in enumerate(links)):
        raise Declined
    maps = tuple(each.map for each in parts)
    return Layout(first.source, first.normalizer, [], links, tail, maps if any(maps) else ())


def _trunk(x: Rows) -> Any:
    """All that comes before the last layer."""
    return x.source, x.normalizer, x.layers[:-1], [name for name, _ in x.layers]


def _link(layers: list[Any], activation: int) -> Link:
    weights, biases = ([each._parameters[name] for each in layers] for name in ("weight", "bias"))
    masks = [mask_of(layer) if isinstance(layer, MaskedLinear) else None for layer in layers]
    link = Link(weights, masks, biases, activation)
    for layer, weight, mask in zip(layers, weights, masks, strict=True):
        if mask is not None and (mask.shape, mask.dtype) != (weight.shape, torch.bool):
            raise Declined
        if mask_of(layer, "bias") is not None or getattr(layer, "execution", None) == "sparse":
            raise Declined
    if not all(map(compiled_for, weights + biases)):
        raise Declined
    return link
