"""Turns a network into stages, by passing the ids of its values through the layers."""

import math
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse
from torch import Tensor, nn

from ....agents.backends.rule import symbols
from ....agents.connectome.layers import Circuit, Population, Roster, Synapses
from ....agents.masks.layers import masked_weight, plain_type
from ....agents.masks.sparse_linear import SparseLinear
from ....agents.networks.cells import UnitwiseCell
from ....agents.networks.inputs import Branches, Image
from ....agents.networks.network import AppendLogStd, Network
from ....agents.networks.normalizer import ImageNormalizer, Normalizer
from ....agents.networks.recurrent import Cell, Stack
from .stages import Affine, Ids, Memory, Sense, Stage

_ACTIVATIONS = {nn.Tanh: "tanh", nn.ReLU: "relu"}
_FUNCTIONS = {None: lambda x: x, "tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}
_PADDINGS: dict[str, Any] = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


class Unsupported(Exception):
    """Says what `module` is or does that no stage can."""

    def __init__(self, module: nn.Module, what: str | None = None) -> None:
        super().__init__(what or f"is a {plain_type(module).__name__}")
        self.module = module


class Lowering:
    """`stages` compute the ids `outputs`. `constants` has each id's value, or NaN if it varies."""

    def __init__(self, network: Network) -> None:
        self.constants = np.empty(0)
        sizes = list(map(math.prod, network.state_shapes.values()))
        self._state_starts = np.cumsum([0, *sizes])[:-1, None]
        self._sense = self._senses(network)
        self.stages: list[Stage] = [self._sense]
        self.outputs = self._chain(
            network.layers, self._sense.outputs.reshape(network.observation_shape)
        )

    def needed_for(self, wanted: Ids) -> np.ndarray:
        """A flag for each id. In a memory, each pass follows the feedback one step further."""
        needed, count = np.zeros(len(self.constants), bool), 0
        needed[wanted] = True
        while count < (count := needed.sum()):
            for stage in reversed(self.stages):
                stage.require(needed)
        return needed

    def _new(self, *shape: int) -> Ids:
        start = len(self.constants)
        self.constants = np.r_[self.constants, np.full(math.prod(shape), np.nan)]
        return np.arange(start, len(self.constants)).reshape(shape)

    def _senses(self, network: Network) -> Sense:
        sources, options = [], []
        starts = accumulate((math.prod(entry.shape) for entry in network.entries), initial=0)
        for entry, start in zip(network.entries, starts, strict=False):
            own = start + np.arange(math.prod(entry.shape))
            sources.append(own.repeat(entry.choices or 1))
            firsts = entry.starts or [0] * len(entry.choices)
            counted = [np.arange(a, a + n) for a, n in zip(firsts, entry.choices, strict=True)]
            options += counted or [np.full(len(own), np.nan)]
        source, option = np.concatenate(sources), np.concatenate(options).astype(float)
        ids = self._new(len(source))
        if (scale := network.normalizer) is None:
            return Sense(ids, source, option, np.ones(len(ids)))
        if type(scale) not in (Normalizer, ImageNormalizer):
            raise Unsupported(scale)
        # An image's normaliser works in float32.
        mean = scale.mean.float() if type(scale) is ImageNormalizer else scale.mean
        gain, mean = _array(scale.gain()).ravel(), _array(mean).ravel()
        return Sense(ids, source, option, gain, mean, scale.LIMIT)

    def _chain(self, layers: Any, x: Ids) -> Ids:
        for layer in layers:
            x = self._layer(layer, x)
        return x

    def _layer(self, layer: Any, x: Ids) -> Ids:
        kind = plain_type(layer)
        if kind in (nn.Identity, nn.Dropout, Roster):
            return x
        if kind is nn.Flatten:
            return layer(torch.tensor(x)[None])[0].numpy()
        if kind is nn.Sequential:
            return self._chain(layer, x)
        if kind is Branches:
            pairs = zip(layer.branches, np.split(x, np.cumsum(layer.sizes)[:-1]), strict=True)
            return np.concatenate([self._layer(branch, part) for branch, part in pairs])
        if kind is Image:
            self._sense.gain[x] *= layer.scale  # it has one only if there is no normaliser
            return Image(layer.shape, layer.height_axis)(torch.tensor(x))[0].numpy()
        if kind is AppendLogStd:
            return np.r_[x, self._new(len(layer.log_std))]  # which the likeliest action ignores
        if kind in (nn.Linear, SparseLinear, Synapses):
            rows = x.reshape(-1, x.shape[-1])
            return self._product(rows, _matrix(layer), _bias(layer)).reshape(*x.shape[:-1], -1)
        if kind in (nn.Conv1d, nn.Conv2d):
            return self._convolution(layer, x)
        if kind in _ACTIVATIONS or kind is Population:
            return self._activation(layer, x)
        if kind is Circuit:
            return self._circuit(layer, x)
        if isinstance(layer, Cell):
            return self._cells(layer.cells if kind is Stack else [layer], x)
        raise Unsupported(layer)

    def _affine(self, inputs: Ids, matrix: Any, bias: np.ndarray) -> Affine:
        """Inputs that are the same constant at every position move into the bias."""
        values = self.constants[inputs]
        is_fixed = (values == values[0]).all(0)
        bias = bias + matrix @ np.where(is_fixed, values[0], 0)
        matrix = sparse.csr_array(matrix)[:, ~is_fixed]
        matrix.eliminate_zeros()
        stage = Affine(self._new(len(inputs), len(bias)), inputs[:, ~is_fixed], matrix, bias)
        self._note_constants(stage)
        return stage

    def _note_constants(self, stage: Affine) -> None:
        values = _FUNCTIONS[stage.activation](stage.bias)
        self.constants[stage.outputs] = np.where(np.diff(stage.matrix.indptr), np.nan, values)

    def _product(self, inputs: Ids, matrix: Any, bias: np.ndarray) -> Ids:
        self.stages.append(stage := self._affine(inputs, matrix, bias))
        return stage.outputs

    def _convolution(self, layer: Any, x: Ids) -> Ids:
        if layer.groups != 1 or max(layer.dilation) > 1 or isinstance(layer.padding, str):
            raise Unsupported(layer, "has groups, dilation or a padding by name")
        if any(layer.padding):
            if layer.padding_mode not in _PADDINGS:
                raise Unsupported(layer, "pads with zeros")
            margins = [(0, 0), *((side, side) for side in layer.padding)]
            x = np.pad(x, margins, _PADDINGS[layer.padding_mode])
        windows: Any = sliding_window_view(x, (len(x), *layer.kernel_size))[0]
        windows = windows[tuple(slice(None, None, step) for step in layer.stride)]
        sides = windows.shape[: len(layer.stride)]
        outputs = self._product(windows.reshape(math.prod(sides), -1), _matrix(layer), _bias(layer))
        return outputs.T.reshape(-1, *sides)

    def _activation(self, layer: Any, x: Ids) -> Ids:
        stage = self.stages[-1]
        if not isinstance(stage, Affine) or stage.activation or not np.isin(x, stage.outputs).all():
            raise Unsupported(layer, "does not follow a linear layer or a convolution")
        self._activate(stage, layer)
        return x

    def _activate(self, stage: Affine, layer: Any) -> None:
        if type(layer) is Population:
            alive, layer = _array(layer.alive), layer.function
            stage.matrix, stage.bias = sparse.diags_array(alive) @ stage.matrix, alive * stage.bias
            stage.matrix.eliminate_zeros()
        stage.activation = _ACTIVATIONS[type(layer)]
        self._note_constants(stage)

    def _circuit(self, layer: Circuit, x: Ids) -> Ids:
        size, where = layer.synapses.out_features, layer.inputs.numpy()
        before, after = self._new(2, 1, size)
        entering = sparse.csr_array((np.ones(len(x)), (where, np.arange(len(x)))), (size, len(x)))
        matrix = sparse.hstack([entering, _matrix(layer.synapses)], "csr")
        drive = self._affine(np.r_[x, before[0]][None], matrix, _bias(layer.synapses))
        self._activate(drive, layer.population)
        (target,), (h,) = symbols("gate", 1), symbols("state", 1)
        rule = [target if layer.leak == 1 else h + layer.leak * (target - h)]
        places, none = np.arange(size)[None], np.empty((0, size))
        memory = Memory(places, before, [drive], drive.outputs, none, rule, after, layer.steps)
        self.stages.append(memory)
        return after[0, layer.outputs.numpy()]

    def _cells(self, cells: Any, x: Ids) -> Ids:
        start = 0
        for cell in cells:
            if type(cell).forward is not UnitwiseCell.forward:
                _refuse_cell(cell, "has a step of its own")
            for depth in range(cell.num_layers):
                places = self._state_starts + np.arange(start, start := start + cell.hidden_size)
                x = self._cell_layer(cell, depth, places, x)
        return x

    def _cell_layer(self, cell: UnitwiseCell, depth: int, places: np.ndarray, x: Ids) -> Ids:
        names = zip(cell.roles(), cell.parameter_names(depth), strict=True)
        own = {role: masked_weight(cell, name) for role, name in names}
        before, after = self._new(2, *places.shape)
        sides = {"ih": x, "hh": before[0]} if cell.feedback else {"ih": x}
        drives = []
        for group in [["ih", "hh"]] if cell.feedback == "added" else [[side] for side in sides]:
            matrix = np.hstack([_array(own[f"weight_{side}"]) for side in group])
            bias = np.sum([_array(own[f"bias_{side}"]) for side in group], 0)
            drives.append(self._affine(np.hstack([sides[s] for s in group])[None], matrix, bias))
        gates = np.vstack([drive.outputs.reshape(cell.gates, -1) for drive in drives])
        values = cell.constants(*(own[role] for role in cell.unit_parameters))
        constants = np.array([_array(torch.as_tensor(v).expand(cell.hidden_size)) for v in values])
        given = symbols("gate", len(gates)) + symbols("constant", len(constants))
        try:
            rule = list(cell.update(*given, *symbols("state", len(before))))
        except (AttributeError, TypeError) as error:
            _refuse_cell(cell, f"has an update that can't be read ({error})")
        self.stages.append(Memory(places, before, drives, gates, constants, rule, after))
        return after[0]


def _refuse_cell(cell: nn.Module, why: str) -> NoReturn:
    raise Unsupported(cell, f"is a {plain_type(cell).__name__}, which {why}")


def _array(tensor: Tensor) -> np.ndarray:
    if not tensor.isfinite().all():
        raise ValueError("the policy holds a number that is not finite")
    return tensor.detach().double().numpy().copy()


def _matrix(layer: Any) -> Any:
    if not isinstance(layer, SparseLinear):
        return sparse.csr_array(_array(masked_weight(layer).flatten(1)))
    values = layer.edge_weights() if isinstance(layer, Synapses) else layer.values
    shape = layer.out_features, layer.in_features
    return sparse.csr_array((_array(values), tuple(layer.edges.numpy())), shape)


def _bias(layer: Any) -> np.ndarray:
    if (bias := masked_weight(layer, "bias")) is None:
        return np.zeros(getattr(layer, "out_features", None) or layer.out_channels)
    return _array(bias)
