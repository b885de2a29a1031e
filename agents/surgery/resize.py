"""Prepares a freshly built model for the saved state of one that has lost units."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..networks.network import Network
from .chain import hidden_layers, layer_spec
from .cuts import Cut, apply_cuts, as_optimizers, commit_cuts
from .layer_specs import Units
from .replace import Model
from .sandbox import sandbox


def resize_to(
    model: Model, state_dict: Mapping[str, Tensor], *, optimizers: Iterable[Optimizer] = ()
) -> Model:
    """Shrink the layers of `model` to their shapes in `state_dict`, and return it.

    Nothing is loaded: go on with `load_state_dict`, on the model and on `optimizers`. If no removal
    of units gives those shapes, a ValueError names the tensor and nothing is changed.
    """
    optimizers = as_optimizers(optimizers)
    names = {module: name for name, module in model.named_modules()}
    cuts = []
    for units in _shrinkable(model):
        for name, dim, _ in units.axes[:1]:
            own = getattr(units.layer, name)
            saved = state_dict.get(f"{names[units.layer]}.{name}".lstrip("."), own)
            if saved.ndim == own.ndim:
                size = units.size * saved.shape[dim] // own.shape[dim]
                if 0 < size < units.size:
                    cuts.append(Cut(units, torch.arange(units.size, device="cpu") < size))
    with sandbox(model):
        apply_cuts(cuts)
        for key, own in model.state_dict().items():
            if isinstance(own, Tensor) and state_dict.get(key, own).shape != own.shape:
                raise ValueError(
                    f"{key!r} was saved with shape {tuple(state_dict[key].shape)}, and removing "
                    f"units from this model comes no nearer than {tuple(own.shape)}"
                )
    commit_cuts(model, cuts, optimizers)
    return model


def _shrinkable(model: nn.Module) -> Iterator[Units]:
    settled = set()
    for module in model.modules():
        if isinstance(module, Network):
            # Its other sizes are the env's, so a difference there means the wrong file.
            settled.update(module.modules())
            for hidden in hidden_layers(module).values():
                yield from (hidden.units, hidden.consumers)
        elif module not in settled and (spec := layer_spec(module)):
            yield from spec.sides
