"""Builds the standard actors and critics from an env's specs."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase

from ..checks import Count, checked
from ..masks.allocation import Allocation, keeping_fan_in
from ..masks.apply import apply_masks, pruned_parameters
from ..masks.weights import maskable_weights
from .bodies import image_body, initialised, own_body
from .cells import CELLS
from .heads import Head
from .inputs import Entry, joined_shape
from .modules import Actor, Critic
from .network import AppendLogStd, Network
from .recurrent import Cell, Stack
from .specs import action_head, choose_scaling, observation_entries

CellName: Any = Literal[tuple(CELLS)]
Memory = Annotated[
    CellName | Callable[..., Any] | None,  # pyright: ignore[reportInvalidTypeForm]
    Field(description=f"one of {', '.join(CELLS)}, or a Cell or its class, or None"),
]
Activation = Literal["tanh", "relu"]
Span = Annotated[int, Field(ge=2)]
InputSpan = Sequence[Annotated[float, Field(ge=1, le=1e9)]] | None
Keys = Sequence[Any] | None
Convolutions = Sequence[Sequence[Count]] | None
_HIDDEN = (64, 64)
_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


@checked
def make_actor(
    env: EnvBase,
    *,
    hidden: Sequence[Count] = _HIDDEN,
    memory: Memory = None,
    memory_layers: int = 1,
    memory_span: Span | None = None,
    input_span: InputSpan = None,
    channels: Sequence[Count] = (),
    activation: Activation = "tanh",
    sparsity: float = 0.0,
    allocation: Allocation = "erk",
    masks: Any = None,
    log_std: float = -0.5,
    state_dependent_std: bool = False,
    normalize: bool = True,
    in_keys: Keys = None,
    body: nn.Module | None = None,
    convolutions: Convolutions = None,
    squash: bool = False,
    scale_actions: bool | None = None,
) -> Actor:
    """A masked actor for `env`, on the env's device.

    Args:
        hidden: The width of each hidden layer.
        memory: Makes the first hidden layer a memory of `memory_layers` layers: "lstm", "gru",
            "rnn", "ctrnn", "lru", or a `Cell` of your own or its class.
        memory_span: The most steps over which the memory must last. Its units then start with
            time constants spread up to that. Without it, an LSTM forgets within about 4 steps.
        input_span: For each observation, how many times smaller than 1 it can be and still matter.
            A quarter of the first layer starts with weights on it that are spread up to that.
        channels: Circular convolutions that come first, for observations of shape [channel, ring].
        sparsity: The share of weights that a random static mask removes, spread by `allocation`.
        masks: Your own masks, which replace the random ones: a mapping from the names in
            `actor.network.named_parameters()`, or a list with a mask or None for each matrix.
        log_std: The initial log σ of continuous actions.
        state_dependent_std: Whether the last layer computes log σ.
        normalize: Whether to standardise observations by running statistics.
        in_keys: The entries that it reads, by default all of the env's observations.
        body: Your own feature extractor, which comes before the hidden layers.
        convolutions: [filters, kernel, stride] of each layer that images pass through. The default
            depends on their size. With none, `()`, they are flattened.
        squash: Whether real actions pass through a tanh, in place of being clipped.
        scale_actions: Whether means and σ are stretched to the box. By default they are, unless
            it holds 0 and is a million wide, as bounds that stand for infinity do.
    """
    head, size = action_head(env, squash)
    choose_scaling(head, True if squash and scale_actions is None else scale_actions)
    if state_dependent_std and not head.low:
        raise ValueError(
            "state_dependent_std needs continuous actions, and this env's are discrete"
        )
    entries, first, shape = _first_layers(env, in_keys, body, convolutions, normalize)
    layers, width = _hidden_layers(
        shape, hidden, memory, memory_layers, memory_span, channels, activation
    )
    _spread_inputs([*first, *layers], input_span)
    # Small outputs make the first policy the same in every state.
    last = initialised(nn.Linear(width, size + len(head.low) * state_dependent_std), 0.01)
    nn.init.constant_(last.bias[size:], log_std)
    learnt = None if state_dependent_std else log_std
    actor = _actor(env, entries, [*first, *layers, last], head, learnt, normalize)
    _mask(actor.network, sparsity, allocation, masks)
    return actor


@checked
def make_critic(
    env: EnvBase,
    *,
    hidden: Sequence[Count] = _HIDDEN,
    memory: Memory = None,
    memory_layers: int = 1,
    memory_span: Span | None = None,
    input_span: InputSpan = None,
    channels: Sequence[Count] = (),
    activation: Activation = "tanh",
    sparsity: float | None = 0.0,
    allocation: Allocation = "erk",
    masks: Any = None,
    normalize: bool = True,
    in_keys: Keys = None,
    body: nn.Module | None = None,
    convolutions: Convolutions = None,
) -> Critic:
    """A value function for `env`, on the env's device. The arguments are as in `make_actor`."""
    entries, first, shape = _first_layers(env, in_keys, body, convolutions, normalize)
    layers, width = _hidden_layers(
        shape, hidden, memory, memory_layers, memory_span, channels, activation
    )
    _spread_inputs([*first, *layers], input_span)
    layers = [*first, *layers, initialised(nn.Linear(width, 1), 1.0)]
    network = Network(joined_shape(entries), layers, normalize, entries)
    if sparsity or masks is not None:  # a config's section has None for no sparsity
        _mask(network, sparsity or 0.0, allocation, masks)
    return Critic(network.to(env.device))


def actor_from_layers(
    env: EnvBase, layers: Sequence[nn.Module], log_std: float | None, normalize: bool
) -> Actor:
    """An actor whose last layer gives the means or logits, or with no `log_std` all outputs."""
    entries = _without_images(observation_entries(env).values())
    choose_scaling(head := action_head(env)[0], None)
    return _actor(env, entries, layers, head, log_std, normalize)


def _actor(
    env: EnvBase,
    entries: Sequence[Entry],
    layers: Sequence[nn.Module],
    head: Head,
    log_std: float | None,
    normalize: bool,
) -> Actor:
    if head.low and log_std is not None:
        layers = [*layers, AppendLogStd(len(head.low), log_std)]
    return Actor(Network(joined_shape(entries), layers, normalize, entries).to(env.device), head)


def observation_shape(env: EnvBase, in_keys: Keys = None) -> tuple[int, ...]:
    """Of the one tensor that a network takes."""
    return joined_shape(list(observation_entries(env, in_keys).values()))


def _first_layers(
    env: EnvBase, in_keys: Keys, body: Any, convolutions: Convolutions, normalize: bool
) -> tuple[list[Entry], list[nn.Module], tuple[int, ...]]:
    """The entries, the layers before the hidden ones, and the shape that those give."""
    if isinstance(body, TensorDictModuleBase) and in_keys is None:
        in_keys = body.in_keys
    named = observation_entries(env, in_keys)
    entries = list(named.values())
    if body is not None:
        if convolutions:
            raise ValueError("body takes the place of the convolutions: give one of the two")
        return entries, *own_body(body, named)
    if convolutions is not None and not convolutions:
        entries = _without_images(entries)
    return entries, *image_body(entries, convolutions, normalize)


def _without_images(entries: Iterable[Entry]) -> list[Entry]:
    return [entry._replace(height_axis=None) for entry in entries]


def _hidden_layers(
    shape: tuple[int, ...],
    hidden: Sequence[int],
    memory: Memory,
    memory_layers: int,
    memory_span: int | None,
    channels: Sequence[int],
    activation: Activation,
) -> tuple[list[nn.Module], int]:
    if isinstance(memory, Cell) and hidden is _HIDDEN:
        hidden = (memory.hidden_size, *hidden[1:])
    if memory and (not hidden or memory_layers < 1):
        raise ValueError("a memory needs a width in hidden, and memory_layers of at least 1")
    if not memory and memory_span is not None:
        raise ValueError("memory_span sets how long a memory lasts, so it needs a memory")
    if not memory and memory_layers != 1:
        logging.getLogger(__name__).warning("memory_layers has no effect without a memory")
    if channels and len(shape) != 2:
        raise ValueError(f"channels needs observations of shape [channel, ring], not {shape}")

    layers: list[nn.Module] = []
    for count in channels:
        convolution = nn.Conv1d(shape[0], count, 5, stride=2, padding=2, padding_mode="circular")
        layers += [initialised(convolution, math.sqrt(2)), _ACTIVATIONS[activation]()]
        shape = (count, (shape[1] + 1) // 2)
    if len(shape) != 1:
        layers.append(nn.Flatten())
    width = math.prod(shape)
    for index, size in enumerate(hidden):
        if memory and index == 0:
            layers.append(_cell(memory, width, size, memory_layers, memory_span))
        else:
            layers += [
                initialised(nn.Linear(width, size), math.sqrt(2)),
                _ACTIVATIONS[activation](),
            ]
        width = size
    return layers, width


@torch.no_grad()
def _spread_inputs(layers: Sequence[nn.Module], spans: Sequence[float] | None) -> None:
    """Training moves a weight by about 1, and so would never find the one that senses 0.001."""
    if spans is None:
        return
    if not layers or not isinstance(layers[0], nn.Linear | Cell):
        raise ValueError("input_span needs flat observations that go straight to a hidden layer")
    weight = next(each for each in layers[0].parameters() if each.ndim == 2)
    if len(spans) != weight.shape[1]:
        raise ValueError(
            f"input_span needs a number for each of the {weight.shape[1]} inputs, not {len(spans)}"
        )
    for column, span in zip(weight[::4].T, spans, strict=True):
        if span > 1:
            column.copy_(span ** torch.linspace(1, 0.25, len(column)) * column.sign())


def _cell(memory: Any, inputs: int, size: int, layers: int, span: int | None) -> Cell:
    if isinstance(memory, nn.Module):
        if layers != 1 or span is not None:
            raise ValueError("memory_layers and memory_span need a cell's class, not a built cell")
        return _fitting(memory, inputs, size)
    if isinstance(memory, str):
        cell = CELLS[memory](inputs, size, layers)
    else:
        cells = [_fitting(memory(n, size), n, size) for n in (inputs, *[size] * (layers - 1))]
        cell = cells[0] if layers == 1 else Stack(cells)
    with torch.no_grad():
        cell.initialise(span)
    if span is not None:
        vars(cell)["memory_span"] = span  # for a run's record, as random biases don't show it
    return cell


def _fitting(cell: Any, inputs: int, size: int) -> Cell:
    if not isinstance(cell, Cell):
        raise ValueError(
            f"memory must be a sparsefly.agents.Cell, not a {type(cell).__name__}. Subclass Cell "
            f"and write its step, or name one of {', '.join(CELLS)}"
        )
    if (cell.input_size, cell.hidden_size) != (inputs, size):
        raise ValueError(
            f"the memory has {cell.input_size} inputs and {cell.hidden_size} units, but it is "
            f"given {inputs} inputs and hidden asks for {size} units. Pass its class to size it"
        )
    return cell


def _mask(network: Network, sparsity: float, allocation: Allocation, masks: Any) -> None:
    if pruned_parameters(network):
        apply_masks(network)
    named = None if masks is None else _by_name(masks, list(maskable_weights(network)))
    # Even a dense actor gets masks, because one added later would not reach running workers.
    with keeping_fan_in(network):
        apply_masks(network, named, sparsity=sparsity, allocation=allocation)


def _by_name(masks: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(masks, Mapping):
        return masks
    if not isinstance(masks, list | tuple) or len(masks) != len(names):
        raise ValueError(
            f"masks must be a mapping by name, or a list with a mask or None for each of: "
            f"{', '.join(names)}"
        )
    return {name: mask for name, mask in zip(names, masks, strict=True) if mask is not None}
