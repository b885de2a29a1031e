"""Layers with a memory that can be cleared in the middle of a sequence."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backends.cpu.lstm import cell_step
from ..masks.layers import Masked, masked_weight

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

    def forward(self, inputs: Tensor, state: State, keep: Tensor) -> tuple[Tensor, State]:
        hiddens, cells = [], []
        for layer in range(self.num_layers):
            w_ih, w_hh, b_ih, b_hh = (masked_weight(self, n) for n in self.parameter_names(layer))
            h, c = state[HIDDEN_KEY][:, layer], state[CELL_KEY][:, layer]
            outputs = []
            driven = F.linear(inputs, w_ih, b_ih + b_hh)
            for drive, carry in zip(driven.unbind(), keep.unsqueeze(-1).unbind(), strict=True):
                h, c, _ = cell_step(drive + F.linear(h * carry, w_hh), c * carry)
                outputs.append(h)
            inputs = torch.stack(outputs)
            hiddens.append(h)
            cells.append(c)
        return inputs, {HIDDEN_KEY: torch.stack(hiddens, 1), CELL_KEY: torch.stack(cells, 1)}

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"
