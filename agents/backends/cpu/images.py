"""The convolutions with which a small network starts, and the wide layer that follows them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from .branches import Branch
from .chain import Link, aligned
from .convolution import Convolution
from .wide import WideLayer, padded


class ImageFront:
    """Branches side by side, and then a link. `set_weights`, `forward` and then `backward`."""

    def __init__(self, branches: Sequence[Branch], link: Link) -> None:
        self._stacks, column, feature = [], 0, 0
        for branch in branches:
            self._stacks.append(_Stack(branch, column, feature))
            column, feature = column + branch.sizes[0], feature + branch.sizes[-1]
        self._wide = WideLayer(link)
        layers = [*(each for stack in self._stacks for each in stack.layers), self._wide]
        self.parameters = [p for layer in layers for p in layer.parameters]
        self._places, self.size = {}, 0
        for layer in layers:
            self._places[layer] = slice(self.size, self.size + layer.size)
            self.size += layer.size
        self._features = cache(lambda rows: padded(rows, feature))

    def set_weights(self, flat: np.ndarray) -> None:
        for layer, place in self._places.items():
            layer.set_weights(flat[place])

    def forward(self, x: np.ndarray) -> np.ndarray:
        features = self._features(len(x))
        for stack in self._stacks:
            stack.forward(x, features)
        return self._wide.forward(features)

    def backward(self, d: np.ndarray, gradient: np.ndarray) -> None:
        """Write the parameters' packed `gradient`. Nothing ever comes before the images."""
        gradients = {layer: gradient[place] for layer, place in self._places.items()}
        d = self._wide.backward(d, gradients[self._wide])
        for stack in self._stacks:
            stack.backward(d, gradients)


class _Stack:
    """One branch, which starts at that column of the inputs and of the features."""

    def __init__(self, branch: Branch, column: int, feature: int) -> None:
        self._columns = slice(column, column + branch.inputs)
        self._features, last = slice(feature, feature + branch.sizes[-1]), len(branch.filters) - 1
        self.layers = [
            Convolution(filters, (column * (depth == 0), feature * (depth == last)))
            for depth, filters in enumerate(branch.filters)
        ]
        self._inner = cache(lambda _, rows: [aligned(rows, size) for size in branch.sizes[1:-1]])

    def forward(self, x: np.ndarray, features: np.ndarray) -> None:
        if not self.layers:
            features[:, self._features] = x[:, self._columns]
        values = [x, *self._inner("values", len(x)), features]
        for depth, layer in enumerate(self.layers):
            layer.forward(values[depth], values[depth + 1])

    def backward(self, d_features: np.ndarray, gradients: dict[Any, np.ndarray]) -> None:
        flowing = [d_features[:0], *self._inner("flowing", len(d_features)), d_features]
        for depth, layer in reversed(list(enumerate(self.layers))):
            flowing[depth].fill(0)
            layer.backward(flowing[depth + 1], gradients[layer], flowing[depth])
