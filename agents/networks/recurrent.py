"""Layers with a memory that can be cleared in the middle of a sequence."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..masks.layers import Masked, masked_weight
from ..seam import stage

State = dict[str, Tensor]
"""Recurrent state by TensorDict key. Each tensor is [env, ...], and an episode starts from zero."""

HIDDEN_KEY, CELL_KEY = "recurrent_state_h", "recurrent_state_c"


class Recurrent(nn.Module, ABC):
    """The one layer of a `Network` that sees time."""

    @property
    @abstractmethod
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each state tensor, for one env."""

    @abstractmethod
    def forward(self, inputs: Tensor, state: State, keep: Tensor) -> tuple[Tensor, State]:
        """Map `inputs` [time, env, feature] to outputs and the last state.

        `keep` [time, env] is 0.0 where an episode starts and 1.0 elsewhere. The state is multiplied
        by it before that step.
        """


class ResettableLSTM(Masked, Recurrent):
    """An LSTM with the parameters of `nn.LSTM` and the state keys of TorchRL's `LSTMModule`."""

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        for name, parameter in nn.LSTM(input_size, hidden_size, num_layers).named_parameters():
            self.register_parameter(name, parameter)

    @property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys((HIDDEN_KEY, CELL_KEY), (self.num_layers, self.hidden_size))

    @staticmethod
    def parameter_names(layer: int) -> list[str]:
        return [f"{kind}_l{layer}" for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]

    def forward(
        self, inputs: Tensor, state: State, keep: Tensor, every_state: bool = False
    ) -> tuple[Tensor, State]:
        """With `every_state`, the state has a time axis first."""
        states: dict[str, list[Tensor]] = {HIDDEN_KEY: [], CELL_KEY: []}
        for layer in range(self.num_layers):
            weights = (masked_weight(self, name) for name in self.parameter_names(layer))
            h, c = state[HIDDEN_KEY][:, layer], state[CELL_KEY][:, layer]
            inputs, c, cells = lstm_layer(inputs, h, c, keep, *weights)
            states[HIDDEN_KEY].append(inputs if every_state else inputs[-1])
            states[CELL_KEY].append(cells if every_state else c)
        return inputs, {key: torch.stack(layers, -2) for key, layers in states.items()}

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"


@stage("lstm", always=False)
def lstm_layer(
    x: Tensor, h: Tensor, c: Tensor, keep: Tensor,
    w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """For `x` [time, env, feature]: each hidden state, the last cell, and each cell, detached."""
    hiddens, cells = [], []
    driven = F.linear(x, w_ih, b_ih + b_hh)
    for drive, carry in zip(driven.unbind(), keep.unsqueeze(-1).unbind(), strict=True):
        h, c, _ = lstm_cell(drive + F.linear(h * carry, w_hh), c * carry)
        hiddens.append(h)
        cells.append(c.detach())
    return torch.stack(hiddens), c, torch.stack(cells)


def lstm_cell(pre_activations: Tensor, c: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The next hidden state, the next cell, and the input, forget, candidate and output gates."""
    i, f, g, o = pre_activations.chunk(4, -1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, (i, f, g, o)
