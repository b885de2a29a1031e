"""Learning from a target or reward that arrives after the output it judges."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..checks import Count, checked
from ..masks.layers import masked_weights
from .common import copy_data

RandomSource = torch.device | torch.Generator


class _Conditions(NamedTuple):
    """What decides an output besides inputs and weights."""

    training: list[bool]
    random_states: list[tuple[RandomSource, Tensor]]


class _Prediction(NamedTuple):
    inputs: Any
    tensors: dict[str, Tensor]
    conditions: _Conditions
    outputs: list[Tensor]


class LateFeedback:
    """Predict now, and take that prediction's gradient when its feedback arrives, in any order.

    Each open ticket keeps the inputs, the outputs, the random state and one copy of the weights
    and buffers, but no graph. At most `max_open` may be open. Torch's global random state is
    always replayed; name any `torch.Generator` that the model draws from in `generators`.
    """

    @checked
    def __init__(
        self, model: nn.Module, *, max_open: Count = 64, generators: Iterable[torch.Generator] = ()
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"LateFeedback needs an nn.Module, not a {type(model).__name__}")
        self._model = model
        self._max_open = int(max_open)
        self._generators = list(generators)
        if not all(isinstance(generator, torch.Generator) for generator in self._generators):
            raise TypeError("generators must all be torch.Generator objects")
        self._open: dict[int, _Prediction] = {}
        self._issued = 0

    @property
    def open_tickets(self) -> list[int]:
        """Oldest first."""
        return list(self._open)

    def predict(self, *args: Any, **kwargs: Any) -> tuple[Any, int]:
        """The model's output for these arguments, without a graph, and its ticket."""
        if len(self._open) >= self._max_open:
            raise RuntimeError(
                f"{self._max_open} tickets are open, which is the limit; the oldest is "
                f"{self.open_tickets[0]}. Settle or cancel some, or raise max_open"
            )
        inputs = _copy_inputs((args, kwargs))
        tensors = {name: t.detach().clone() for name, t in _named_tensors(self._model).items()}
        devices = {tensor.device for tensor in tensors.values()} | {torch.device("cpu")}
        conditions = _get_conditions(self._model, [*devices, *self._generators])
        with torch.no_grad():
            output = self._model(*args, **kwargs)
        outputs = [tensor.detach().clone() for tensor in _tensors_in(output)]
        ticket = self._issued
        self._open[ticket] = _Prediction(inputs, tensors, conditions, outputs)
        self._issued += 1
        return output, ticket

    def settle(self, ticket: int, loss: Callable[[Any], Tensor]) -> Tensor:
        """Add the gradient of `loss(output)` to `.grad`, close the ticket and return the loss.

        The output is made again under the weights and random draws that first made it. While
        `loss` runs, the model's attributes are those old weights too. If it fails, the ticket
        stays open.
        """
        prediction = self._find(ticket)
        if not callable(loss):
            raise TypeError("loss must be a function of the output, such as lambda y: mse(y, goal)")
        current = _named_tensors(self._model)
        # A layer that got its first mask after the prediction acted with all its weights.
        tensors = {
            f"{target.path}_mask": torch.ones_like(target.mask)
            for target in masked_weights(self._model)
        } | prediction.tensors
        if tree_map(Tensor.size, current) != tree_map(Tensor.size, tensors):
            raise RuntimeError(
                f"the model's shapes have changed since ticket {ticket} was issued, so it can only "
                "be cancelled. Settle open tickets before removing units"
            )
        # Copied again because a forward pass may write to its buffers.
        old = {
            name: tensor.clone().requires_grad_(current[name].requires_grad)
            for name, tensor in tensors.items()
        }
        # What `functional_call` does, but the loss and the backward pass get the old weights too.
        with torch.enable_grad(), _reparametrize_module(self._model, old, tie_weights=True):
            output = self._replay(prediction)
            _check_replay(_tensors_in(output), prediction.outputs, ticket)
            value = loss(output)
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise ValueError("loss must return a tensor with one element")
            value.backward()
        self._accumulate(old)
        del self._open[ticket]
        return value.detach()

    def cancel(self, ticket: int) -> None:
        """Close a ticket whose feedback will never come."""
        self._find(ticket)
        del self._open[ticket]

    def _find(self, ticket: int) -> _Prediction:
        if ticket not in self._open:
            cause = "is already closed" if ticket in range(self._issued) else "was never issued"
            raise ValueError(f"ticket {ticket!r} {cause}")
        return self._open[ticket]

    def _replay(self, prediction: _Prediction) -> Any:
        args, kwargs = _copy_inputs(prediction.inputs)  # it may write to these too
        sources = [source for source, _ in prediction.conditions.random_states]
        present = _get_conditions(self._model, sources)
        try:
            _set_conditions(self._model, prediction.conditions)
            return self._model(*args, **kwargs)
        finally:
            _set_conditions(self._model, present)

    def _accumulate(self, old: dict[str, Tensor]) -> None:
        masks = {target.weight: target.mask for target in masked_weights(self._model)}
        for name, parameter in self._model.named_parameters():
            if (gradient := old[name].grad) is None:
                continue
            if parameter in masks:  # a weight masked since the prediction must not train
                gradient = gradient.masked_fill(~masks[parameter], 0.0)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy_inputs(inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: copy_data(tensor, "an input"), inputs)


def _check_replay(replayed: list[Tensor], original: list[Tensor], ticket: int) -> None:
    # Not bitwise: torch may pick other kernels when it records a graph.
    if len(replayed) != len(original) or not all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and a.allclose(b, 1e-3, 1e-4, equal_nan=True)
        for a, b in zip(replayed, original, strict=True)
    ):
        raise RuntimeError(
            f"replaying ticket {ticket} gave a different output, so its gradient would be wrong. "
            "The model depends on something besides its arguments, parameters, buffers and torch's "
            "global random state: pass that as an argument, or name its generator in `generators`"
        )


def _random_state(source: RandomSource) -> Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    if source.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(source).get_rng_state(source)


def _get_conditions(model: nn.Module, sources: list[RandomSource]) -> _Conditions:
    training = [module.training for module in model.modules()]
    return _Conditions(training, [(source, _random_state(source)) for source in sources])


def _set_conditions(model: nn.Module, conditions: _Conditions) -> None:
    for module, training in zip(model.modules(), conditions.training, strict=True):
        module.training = training
    for source, state in conditions.random_states:
        if isinstance(source, torch.Generator):
            source.set_state(state)
        elif source.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(source).set_rng_state(state, source)
