"""Lets the weights that survive pruning take over from those that went.

Hidden units are strongly correlated, so a least-squares fit of the survivors restores most of what
a layer computed (Hassibi and Stork 1993; by layer, Frantar and Alistarh 2022).
"""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..solver import conjugate_gradient
from .layers import MaskedLinear, mask_of, masked_weight

_RIDGE = 1e-3  # of the inputs' mean square, so that weights stay put where the data says little
_STEPS = 30


@contextmanager
def refitted(model: nn.Module, run: Callable[[], object]) -> Generator[None]:
    """Change masks inside. The linear layers are then fitted to what they gave in `run` before.

    They are fitted in the order in which they run, so each also makes up for the errors of those
    before it. A layer that is frozen, or that runs more than once, is left alone.
    """
    layers = [m for m in model.modules() if isinstance(m, MaskedLinear) and m.weight.requires_grad]
    before: dict[nn.Module, list[Tensor]] = defaultdict(list)
    with torch.no_grad(), ExitStack() as hooks:
        for layer in layers:
            keep = layer.register_forward_hook(lambda m, _, out: before[m].append(out.clone()))
            hooks.enter_context(keep)
        run()
    yield
    with torch.no_grad(), ExitStack() as hooks:
        for layer in (layer for layer in layers if len(before[layer]) == 1):
            fit = partial(_fit, wanted=before[layer][0])
            hooks.enter_context(layer.register_forward_pre_hook(fit))
        run()


def _fit(layer: MaskedLinear, inputs: tuple[Tensor, ...], wanted: Tensor) -> None:
    x = inputs[0].reshape(-1, layer.in_features)
    error = wanted.reshape(len(x), -1) - F.linear(
        x, masked_weight(layer), masked_weight(layer, "bias")
    )
    free = torch.ones_like(layer.weight) if (mask := mask_of(layer)) is None else mask.to(x.dtype)
    has_bias = (
        layer.bias is not None and layer.bias.requires_grad and mask_of(layer, "bias") is None
    )
    x, free = F.pad(x, (0, 1), value=1.0), F.pad(free, (0, 1), value=float(has_bias))
    gram = x.T @ x
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    change = conjugate_gradient(lambda rows: (rows @ gram) * free, (error.T @ x) * free, _STEPS)[0]
    layer.weight.add_(change[:, :-1])
    if has_bias:
        layer.bias.add_(change[:, -1])
