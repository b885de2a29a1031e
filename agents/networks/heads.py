"""Action heads: distributions as functions of a network's outputs.

The outputs are [means, log σ] for a Gaussian, and logits for a categorical distribution.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributions as D
from torch.nn import functional as F
from torchrl.modules import IndependentNormal


def _exp(columns: Tensor) -> Tensor:
    # On a slice of a few columns, torch's exp is many times slower than a copy.
    return columns.contiguous().exp()


class Head(ABC):
    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]
    distribution_class: ClassVar[type[D.Distribution]]

    @abstractmethod
    def parameters(self, outputs: Tensor) -> dict[str, Tensor]:
        """The arguments of `distribution_class`, under the names in `keys`."""

    @abstractmethod
    def act(self, outputs: Tensor, deterministic: bool) -> Tensor:
        """The likeliest action, or a sample that takes the same random draws as TorchRL's."""

    @abstractmethod
    def metric(self, outputs: Tensor, tangent: Tensor) -> Tensor:
        """The Fisher information of the outputs, times a tangent."""

    def distribution(self, outputs: Tensor) -> D.Distribution:
        # Validation reads values on the host.
        arguments: dict[str, Any] = self.parameters(outputs)
        return self.distribution_class(**arguments, validate_args=False)


class Gaussian(Head):
    name = "gaussian"
    keys = ("loc", "scale")
    distribution_class = IndependentNormal

    def parameters(self, outputs: Tensor) -> dict[str, Tensor]:
        mean, log_std = outputs.chunk(2, -1)
        return {"loc": mean, "scale": _exp(log_std)}

    def act(self, outputs: Tensor, deterministic: bool) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        if deterministic:
            return mean
        return torch.addcmul(mean, mean.new_empty(mean.shape).normal_(), _exp(log_std))

    def metric(self, outputs: Tensor, tangent: Tensor) -> Tensor:
        d_mean, d_log_std = tangent.chunk(2, -1)
        return torch.cat([d_mean * _exp(-2 * outputs.chunk(2, -1)[1]), 2 * d_log_std], -1)


class Categorical(Head):
    name = "categorical"
    keys = ("logits",)
    distribution_class = D.Categorical

    def parameters(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"logits": outputs}

    def act(self, outputs: Tensor, deterministic: bool) -> Tensor:
        if deterministic:
            return outputs.argmax(-1)
        # The exponential race behind torch.multinomial, without its checks.
        return (outputs.softmax(-1) / outputs.new_empty(outputs.shape).exponential_()).argmax(-1)

    def metric(self, outputs: Tensor, tangent: Tensor) -> Tensor:
        p = outputs.softmax(-1)
        return p * (tangent - (p * tangent).sum(-1, keepdim=True))


class _IntegerOneHot(D.OneHotCategorical):
    """Gives int64 actions, as TorchRL's one-hot specs ask."""

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return super().sample(torch.Size(sample_shape)).long()

    @property
    def mode(self) -> Tensor:
        return super().mode.long()

    deterministic_sample = mode


class OneHot(Categorical):
    """TorchRL's own Gymnasium wrapper encodes discrete actions this way."""

    name = "one_hot"
    distribution_class = _IntegerOneHot

    def act(self, outputs: Tensor, deterministic: bool) -> Tensor:
        return F.one_hot(super().act(outputs, deterministic), outputs.shape[-1])


HEADS = {head.name: head for head in (Gaussian(), Categorical(), OneHot())}
