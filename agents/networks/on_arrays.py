"""A small feed-forward network run on NumPy arrays, for loops where torch's calls cost the most."""

import math
from collections.abc import Callable
from typing import Self

import numpy as np
from torch import Tensor

from ..backends.cpu.chain import joined
from ..backends.cpu.launch import compiled_for
from .linearization import Linearization
from .network import Network
from .normalizer import Normalizer
from .stages import ChainStage, LogStdStage


class ArrayNetwork:
    """One compiled chain, and perhaps a log σ. Flat arrays follow the order of `parameters`."""

    def __init__(self, network: Network, linearization: Linearization) -> None:
        self._network = network
        first, *rest = linearization.stages
        assert isinstance(first, ChainStage)
        self._chain, self._prepared = first.chain, linearization.prepared
        log_std = [stage.log_std for stage in rest if isinstance(stage, LogStdStage)]
        self._log_std = joined(log_std) if log_std else None
        self.parameters = [*first.chain.parameters, *log_std]

    @classmethod
    def of(cls, network: Network) -> Self | None:
        """None for a network that has any other layer, or that the kernels don't serve."""
        if not compiled_for(network.like) or network.state_shapes:
            return None
        linearization = Linearization(network)
        kinds = [type(stage) for stage in linearization.stages]
        is_chain = kinds in ([ChainStage], [ChainStage, LogStdStage])
        return cls(network, linearization) if is_chain else None

    def evaluator(self) -> Callable[[np.ndarray], np.ndarray]:
        """The outputs for raw observations, at the present weights and with no `backward`."""
        normalizer, shape = self._network.normalizer, self._network.observation_shape
        if normalizer is None:
            scaling = np.zeros(shape), np.ones(shape), math.inf
        else:
            scaling = normalizer.mean.numpy(), normalizer.gain().numpy(), Normalizer.LIMIT
        tail = np.empty(0, np.float32) if self._log_std is None else self._log_std
        return self._chain.evaluator(*scaling, tail)

    def inputs(self, observation: Tensor) -> np.ndarray:
        return np.ascontiguousarray(self._prepared(observation).numpy())

    def set_weights(self, flat: np.ndarray) -> None:
        self._chain.set_weights(flat[: self._chain.size])
        if self._log_std is not None:
            self._log_std = flat[self._chain.size :]

    def forward(self, x: np.ndarray) -> np.ndarray:
        means = self._chain.forward(x)
        if self._log_std is None:
            return means
        outputs = np.empty((len(x), 2, means.shape[1]), np.float32)
        outputs[:, 0], outputs[:, 1] = means, self._log_std
        return outputs.reshape(len(x), -1)

    def backward(self, d_outputs: np.ndarray, gradient: np.ndarray) -> None:
        """Write the flat `gradient`, given that of the last outputs."""
        if self._log_std is not None:
            size = len(self._log_std)
            np.add.reduce(d_outputs[:, size:], out=gradient[self._chain.size :])
            d_outputs = np.ascontiguousarray(d_outputs[:, :size])
        self._chain.backward(d_outputs, gradient[: self._chain.size])
