"""Keeps a policy one function between acting and learning, so that its ratios start at 1.

Networks are in evaluation mode: dropout is off, and batch norm uses its running statistics. Such
statistics, and every `Normalizer`, move once after each update.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from ..walk import modules_of
from . import adapter
from .network import Network
from .normalizer import Moments, Normalizer


class _SeenEnough(Exception):
    pass


def hold_still(model: nn.Module) -> None:
    layers = modules_of(model)
    if any(layer.training and not isinstance(layer, nn.RNNBase) for layer in layers):
        model.eval()
    for layer in layers:
        if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            layer.training = not layer.dropout


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, for a while."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def note_dropout(model: nn.Module, role: str) -> None:
    if names := [name for name, layer in model.named_modules() if _dropout(layer)]:
        logging.getLogger("sparsefly").warning(
            "The %s's dropout (%s) is off, so that it learns from the policy that acted",
            role,
            names[0],
        )


def _dropout(layer: nn.Module) -> Any:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout
    return isinstance(layer, _DropoutNd) and layer.p


@torch.no_grad()
def update_statistics(models: Any, rollout: TensorDictBase) -> None:
    """A layer that several of `models` share moves once."""
    moved: set[nn.Module | None] = set()
    for model in models:
        layers = [layer for layer in model.modules() if layer not in moved]
        networks = [layer for layer in layers if isinstance(layer, Network)]
        # A network's own normaliser needs no pass, unless other modules make its inputs.
        direct = {n.normalizer: n for n in networks if all(e.key in rollout for e in n.entries)}
        inner = [m for m in layers if isinstance(m, Normalizer) and m not in direct]
        running = [layer for layer in layers if _has_statistics(layer)]
        inputs = _training_pass(model, rollout, inner, running) if inner or running else {}
        inputs |= {m: [n.read(rollout)] for m, n in direct.items() if m and m not in moved}
        for normalizer, samples in inputs.items():
            normalizer.update(samples[0] if len(samples) == 1 else torch.cat(samples))
        moved.update(layers)


def _has_statistics(layer: nn.Module) -> bool:
    """As batch norm and spectral norm do. Freezing a layer's weights freezes these too."""
    if not layer._buffers or type(layer).__module__.startswith("sparsefly.agents.connectome"):
        return False
    weights = list(layer.parameters(recurse=False))
    return (
        not isinstance(layer, Moments)
        and any(each.is_floating_point() for each in layer.buffers(recurse=False))
        and (not weights or any(each.requires_grad for each in weights))
    )


def _training_pass(
    model: Any, rollout: TensorDictBase, normalizers: list[Any], running: list[nn.Module]
) -> dict[Any, list[Tensor]]:
    """Runs the model with `running` in training mode, and returns the normalisers' inputs."""
    inputs: dict[Any, list[Tensor]] = {}

    def note(normalizer: Any, args: Any) -> None:
        inputs.setdefault(normalizer, []).append(args[0].reshape(-1, *normalizer.mean.shape))
        if len(inputs) == len(normalizers) and not (running or adapter.is_recurrent(model)):
            raise _SeenEnough

    with ExitStack() as stack, suppress(_SeenEnough):
        for normalizer in normalizers:
            stack.enter_context(normalizer.register_forward_pre_hook(note))
        for layer in running:
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = True
        adapter.outputs(model, rollout)
    return inputs
