"""A small network in training: any memory or convolutions, and then a chain with its loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from .chain import MOST_PIECES, FixedChain, joined, whole_vectors, zeros
from .clipped import categorical, gaussian, squared_error
from .dense import BLOCK_ROWS, standardise_rows
from .descent import RECORD
from .flat import input_rows, scaling_of
from .images import ImageFront
from .layout import Layout
from .maps import Maps
from .memory import FlatMemory


class FlatNetwork:
    """It trains as a `Learner`, whose flat arrays follow the order of `parameters`."""

    def __init__(self, layout: Layout) -> None:
        self._memory = FlatMemory(layout) if layout.memory else None
        self._images = ImageFront(layout.branches, layout.links[0]) if layout.branches else None
        self.chain, self._layout = FixedChain(layout.links[bool(layout.branches) :]), layout
        self._maps, trained = Maps(layout.maps), [p for p in layout.tail if p.requires_grad]
        front = self._memory or self._images
        self.parameters = [*(front.parameters if front else []), *self.chain.parameters, *trained]
        self.outputs = self.chain.outputs * (1 + bool(layout.tail))
        self._front_size, self._parts = front.size if front else 0, 0
        self.needs_python = bool(self._images or (self._memory and self._memory.has_own))

    def join(self, struct: Callable[..., None], start: int, arrays: dict[str, np.ndarray]) -> int:
        """Take the flat arrays from `start`, and return their end. `struct` sets its fields."""
        middle, stop = start + self._front_size, start + sum(p.numel() for p in self.parameters)
        self._weights, self._gradient = (arrays[k][start:middle] for k in ("weights", "gradient"))
        tail = arrays["weights"][middle + self.chain.size : stop]
        tail_size, self._set = self.outputs - self.chain.outputs, struct
        self._fixed_tail = None if len(tail) == tail_size else (tail := zeros(tail_size))
        struct(chain=self.chain.struct, has_images=bool(self._images), tail=tail)
        struct(tail_size=tail_size, start=start, chain_start=middle, stop=stop)
        sums = zeros(MOST_PIECES, whole_vectors(self.chain.size + tail_size))
        records = zeros(MOST_PIECES, 2 * RECORD).view(np.float64)
        family: Any = self._layout.family
        loss = squared_error if family is None else gaussian if family.is_real else categorical
        struct(sums=sums, sums_down=sums.shape[1], records=records)
        struct(loss=loss.address, is_policy=family is not None)
        struct(**self._maps.fields() if self._maps else {})
        return stop

    def read(self, model: Any, rollout: TensorDictBase) -> None:
        """Note the weights, masks, observations and recurrent state."""
        self.chain.read_parameters()
        if self._fixed_tail is not None:
            self._fixed_tail[:] = joined(self._layout.tail)
        if self._memory:
            self._memory.read(model, rollout, self._weights)
            self._set(memory=self._memory.struct, length=rollout.shape[1])
        self.inputs, self._length = input_rows(model, self._layout, rollout), rollout.shape[1]
        self._x = np.empty_like(self.inputs)
        standardise_rows(self.inputs, *scaling_of(self._layout).read(), self._x)
        self._set(x=self._x)

    def make_room(self, parts: int, sizes: list[int]) -> None:
        """For that many threads, and minibatches of those numbers of frames."""
        if parts > self._parts:
            self._parts = parts
            self._set(blocks=zeros(3 * parts, BLOCK_ROWS, self.chain.width))
        if self._memory:
            self._memory.make_room(parts, self._length, [n // self._length for n in sizes])

    def before_step(self, frames: np.ndarray) -> Callable[[], None]:
        """If it `needs_python`. Call the result once the chain's gradients are found."""
        if self._memory:
            self._memory.set_own(self._weights)
            return partial(self._memory.write_own, len(frames) // self._length, self._gradient)
        images: Any = self._images
        images.set_weights(self._weights)
        x = images.forward(self._x.take(frames, 0))
        self._set(x=x, dx=(dx := np.empty_like(x)))
        return partial(images.backward, dx, self._gradient)
