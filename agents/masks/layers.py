"""Torch layers whose weights act through a boolean mask.

The mask of the parameter `name` is the buffer `name_mask`. A plain subclass with a buffer is the
only form that survives deepcopy, pickling and TorchRL's weight sync: the hooks of
`torch.nn.utils.prune` break the first, and parametrizations break the second.
"""

import weakref
from collections.abc import Iterator
from functools import cache
from types import new_class
from typing import Any, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import unserializable_hook

from ..walk import modules_of
from .sparse_autograd import is_traced, sparse_linear
from .sparse_choice import Execution, choose_pattern
from .sparse_pattern import Pattern


class Masked(nn.Module):
    """A layer whose masked weights never act or train, whoever reads them.

    Its own forward pass takes `masked_weight`. Other code, such as the attention that reads its
    `out_proj.weight`, gets the parameter itself, with zeros and no gradient under the mask.
    """

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if not torch.compiler.is_compiling() and name in vars(self).get("_pairs", ()):
            weight, mask = vars(self)["_pairs"][name]
            # A functional call swaps in other tensors one by one, which must not clear each other.
            if value is weight and mask_of(self, name) is mask and mask.shape == weight.shape:
                _seal(self, name, weight, mask)
        return value

    def pair_masks(self) -> None:
        """Note which mask goes with which parameter, after either has been replaced."""
        masks = ((name, weight, mask_of(self, name)) for name, weight in self._parameters.items())
        vars(self)["_pairs"] = {name: (w, mask) for name, w, mask in masks if mask is not None}

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.pair_masks()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.pair_masks()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self.pair_masks()


def _seal(layer: nn.Module, name: str, weight: Tensor, mask: Tensor) -> None:
    if torch.jit.is_tracing():
        return
    with torch._C._DisableFuncTorch():
        weight.data.masked_fill_(~mask, 0.0)  # `data`, so that graphs which hold it stay valid
        is_hooked = any(map(is_mask_hook, (weight._backward_hooks or {}).values()))
        if torch.is_grad_enabled() and weight.requires_grad and not is_hooked:
            weight.register_hook(unserializable_hook(_MaskGradient(layer, name)))


class _MaskGradient:
    def __init__(self, layer: nn.Module, name: str) -> None:
        self._layer, self._name = weakref.ref(layer), name

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        mask = None if (layer := self._layer()) is None else mask_of(layer, self._name)
        if mask is None or gradient is None or mask.shape != gradient.shape:
            return gradient
        return torch.where(mask.bool(), gradient, 0.0)


def is_mask_hook(hook: Any) -> bool:
    return isinstance(hook, _MaskGradient)


def mask_of(layer: nn.Module, name: str = "weight") -> Tensor | None:
    return layer._buffers.get(f"{name}_mask")


def stored_weight(layer: nn.Module, name: str = "weight") -> Any:
    """The parameter, for code that applies the mask itself. Cheaper than the attribute."""
    weight = layer._parameters.get(name)
    return getattr(layer, name) if weight is None else weight


def masked_weight(layer: nn.Module, name: str = "weight") -> Any:
    """The parameter as it acts: zero wherever it is masked, whatever value is stored there."""
    weight, mask = stored_weight(layer, name), mask_of(layer, name)
    return weight if mask is None else torch.where(mask, weight, 0.0)


class MaskedWeight(NamedTuple):
    """One masked parameter, with its mask in each layer that holds it, by the parameter's name."""

    weight: nn.Parameter
    masks: dict[str, Tensor]

    @property
    def path(self) -> str:
        return next(iter(self.masks))

    @property
    def mask(self) -> Tensor:
        return self.masks[self.path]

    def write(self, mask: Tensor) -> None:
        # In place, because losses and collector workers may hold these very tensors.
        for each in self.masks.values():
            each.copy_(mask)


def masked_weights(model: nn.Module) -> Iterator[MaskedWeight]:
    """Each parameter once, however many layers share it."""
    found: dict[nn.Parameter, dict[str, Tensor]] = {}
    has_masks = any(isinstance(layer, Masked) and layer._buffers for layer in modules_of(model))
    for prefix, layer in model.named_modules() if has_masks else ():
        if isinstance(layer, Masked):
            for name, weight in layer._parameters.items():
                if weight is not None and (mask := mask_of(layer, name)) is not None:
                    found.setdefault(weight, {})[f"{prefix}.{name}".lstrip(".")] = mask
    return map(MaskedWeight, found, found.values())


class MaskedLinear(Masked, nn.Linear):
    """Runs on its active weights alone when that is faster. See `set_execution`."""

    execution: Execution = "auto"  # on the class, since masking a layer does not run __init__

    def sparse_pattern(self, rows: int) -> Pattern | None:
        """The current mask's pattern, or None if a batch of `rows` should run dense."""
        mask = mask_of(self)
        if mask is None or self.execution == "dense":
            return None
        forced = self.execution == "sparse"
        return choose_pattern(self, stored_weight(self), mask, rows, forced=forced)

    def forward(self, input: Tensor) -> Tensor:
        bias = masked_weight(self, "bias")
        if not is_traced(input) and input.ndim and input.shape[-1]:
            pattern = self.sparse_pattern(input.numel() // input.shape[-1])
            if pattern is not None:
                return sparse_linear(pattern, stored_weight(self), input, bias)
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
    """For layers whose own forward reads attributes: lends it the masked weights for one call."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        lent = []
        try:
            for layer in self.modules():
                for key in layer._buffers if isinstance(layer, Masked) else ():
                    name = key.removesuffix("_mask")
                    # TensorDict's functional calls put a weight among the plain attributes.
                    store = layer._parameters if name in layer._parameters else vars(layer)
                    if isinstance(store.get(name), Tensor):
                        lent.append((store, name, store[name]))
                        store[name] = masked_weight(layer, name)
            return super().forward(*args, **kwargs)
        finally:
            for store, name, weight in lent:
                store[name] = weight


class MaskedConvTranspose1d(_SwapsWeights, nn.ConvTranspose1d):
    pass


class MaskedConvTranspose2d(_SwapsWeights, nn.ConvTranspose2d):
    pass


class MaskedConvTranspose3d(_SwapsWeights, nn.ConvTranspose3d):
    pass


class _MaskedRecurrent(_SwapsWeights):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._update_flat_weights()  # or the graph of the lent weights stays alive

    def _update_flat_weights(self: Any) -> None:
        """Unlike torch's own, this leaves the parameters where they are in cuDNN's memory."""
        self._flat_weights = [stored_weight(self, name) for name in self._flat_weights_names]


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


class _Derived(Masked):
    """A class from `masked_form`. No module holds it, so a pickle names the class it came from."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (plain_type(self),), self.__getstate__()

    def __prepare_scriptable__(self) -> None:
        raise TypeError(f"TorchScript would ignore the masks of a {type(self).__name__}: trace it")


def _blank(kind: type[nn.Module]) -> nn.Module:
    return object.__new__(masked_form(kind))


@cache
def masked_form(kind: type[nn.Module]) -> type[Masked]:
    """The subclass of `kind` that follows masks. It keeps the forward method of `kind`."""
    if kind in MASKED_FORMS:
        return MASKED_FORMS[kind]
    lender = _MaskedRecurrent if issubclass(kind, nn.RNNBase) else _SwapsWeights
    form = new_class(f"Masked{kind.__name__}", (_Derived, lender, kind))
    form.__module__ = kind.__module__
    return form


def plain_type(layer: nn.Module) -> type[nn.Module]:
    """The class that `layer` had before it was masked."""
    bases = type(layer).__bases__
    is_form = bases[0] is _Derived or type(layer) in MASKED_FORMS.values()
    return bases[-1] if is_form else type(layer)
