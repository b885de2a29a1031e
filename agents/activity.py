"""Watches the layers of any actor or critic on a rollout, and leaves no trace in training."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from .masks.sparse_linear import SparseLinear
from .networks import adapter
from .networks.recurrent import Recurrent
from .seam import PlainCode, using
from .surgery.chain import network_of

LINEAR = (nn.Linear, SparseLinear)
_MEMORIES = (Recurrent, nn.RNNBase, nn.RNNCellBase)
_FRAMES, _STEPS = 512, 32

Watcher = Callable[[nn.Module, Tensor, Tensor], None]


class Activity(NamedTuple):
    means: dict[str, Tensor]  # of each unit's |output|, by the name of its hidden layer
    features: Tensor | None  # [row, unit]: what the last linear layer reads of a hidden one


def dormant_units(means: Tensor, threshold: float) -> Tensor:
    """Those whose mean |output| is at most `threshold` times their layer's (Sokar et al. 2023)."""
    return means <= threshold * means.mean()


def effective_rank(features: Tensor, delta: float = 0.01) -> int:
    """The fewest singular values that make up 1 − δ of the sum of all (Kumar et al. 2021)."""
    x = (features if len(features) >= features.shape[1] else features.T).double()
    values = torch.linalg.eigvalsh(x.T @ x).clamp(min=0).sqrt().flip(0)  # quicker than an SVD
    return int((values.cumsum(0) - values < (1 - delta) * values.sum()).sum())


def sample_of(model: nn.Module, rollout: TensorDictBase, frames: int = _FRAMES) -> TensorDictBase:
    """About `frames` frames, evenly spread, or for a memory the starts of some sequences."""
    envs, length = rollout.shape
    rollout = rollout.select(*model.in_keys, "is_init", strict=False)  # pyright: ignore
    if adapter.is_recurrent(model):
        length = min(length, frames, max(_STEPS, frames // envs))
        return rollout[: math.ceil(frames / length), :length]
    places = torch.linspace(0, envs * length - 1, min(frames, envs * length)).round().long()
    return rollout[places // length, places % length]


@torch.no_grad()
def watch(
    model: nn.Module, steps: TensorDictBase, layers: Iterable[nn.Module], see: Watcher
) -> None:
    """Run `model`, and call `see(layer, input, output)` after each call of one of `layers`."""

    def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor):
            see(layer, inputs[0], output)

    gpus = {p.device for p in model.parameters() if p.is_cuda}
    with ExitStack() as held:
        held.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        # Neither a kernel nor compiled code would call the hooks.
        held.enter_context(using(PlainCode()))
        held.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in layers:
            held.enter_context(layer.register_forward_hook(hook))
        adapter.outputs(model, steps)


def activity_of(model: nn.Module, steps: TensorDictBase) -> Activity:
    """A layer is hidden if the next one to run takes its output, after whatever lies between."""
    names = unit_layers(network_of(model) or model)
    means: dict[str, list[Tensor]] = defaultdict(list)
    reads: dict[nn.Module, list[Tensor]] = defaultdict(list)
    calls: list[tuple[nn.Module, Tensor, torch.Size]] = []

    def see(layer: nn.Module, x: Tensor, output: Tensor) -> None:
        if calls and layer is not calls[-1][0]:
            source, its_input, shape = calls[-1]
            # Two heads that read one tensor are side by side.
            if x is not its_input and (by_unit := _by_unit(x, source, shape)) is not None:
                means[names[source]].append(by_unit.abs().float().mean(0))
        if isinstance(layer, LINEAR):
            reads[layer].append(x.reshape(-1, x.shape[-1]).clone())
        calls.append((layer, x, output.shape))

    watch(model, steps, names, see)
    last = reads.get(calls[-1][0]) if len({layer for layer, *_ in calls}) > 1 else None
    found = {name: torch.stack(each).mean(0) for name, each in means.items()}
    return Activity(found, torch.cat(last) if last else None)


def unit_layers(model: nn.Module) -> dict[nn.Module, str]:
    """With their names. A memory is one layer, whatever it is made of."""
    found, inside = {}, set()
    for name, layer in model.named_modules():
        if isinstance(layer, (*LINEAR, _ConvNd, *_MEMORIES)) and layer not in inside:
            found[layer] = name
            inside.update(layer.modules())
    return found


def _by_unit(x: Tensor, source: nn.Module, shape: torch.Size) -> Tensor | None:
    """`x` as [row, unit], if it can be an output of that `shape`, flattened or pooled."""
    is_map = isinstance(source, _ConvNd)
    if not (is_map and x.ndim == len(shape) and x.shape[:2] == shape[:2]):
        if x.numel() != shape.numel():
            return None
        x = x.reshape(shape)
    x = x.movedim(1, -1) if is_map else x
    return x.reshape(-1, x.shape[-1])
