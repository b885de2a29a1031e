"""What a fast path is, and how it proves itself against the plain code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from itertools import accumulate
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from ..natural.unfused import at_minimum
from ..networks.adapter import cleared
from ..networks.modules import Actor, Critic
from ..networks.normalizer import Normalizer

# Of a result's largest entry, and absolute. Rounding in float32 stays a hundred times below.
_TOLERANCE, _NEGLIGIBLE = 1e-3, 1e-6


class Declined(Exception):
    """A fast path does not apply. It gives a reason, unless nothing could have been faster."""


class FastPath(ABC):
    """One call of a stage. It is built from the stage's arguments, and may raise `Declined`."""

    mirrors: ClassVar[tuple[str, ...]]
    """The plain modules, within `agents`, whose work it does."""
    key: Hashable
    """A proof holds for all calls with the same key."""
    device: torch.device

    @abstractmethod
    def run(self) -> Any:
        """What the plain stage returns, with the same effects and random draws."""

    @abstractmethod
    def sample(self) -> tuple[Any, ...]:
        """Small random arguments like this call's, that share nothing with them."""

    @abstractmethod
    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        """The numbers to compare, by name, after either form has run on a sample."""


def difference(path: FastPath, plain: Callable[..., Any]) -> str | None:
    """None if the two agree on a sample. It leaves no trace in any weight or generator."""
    if path.device.type == "meta":  # which holds no values
        return None
    # A sample may fall on a kink, such as the edge of PPO's clipping, but hardly two in a row.
    for seed in (0, 1):
        try:
            wanted = _outcome(path, plain, seed)
            found = _outcome(path, lambda *args: type(path)(*args).run(), seed)  # pyright: ignore[reportCallIssue]
        except Exception as error:
            return f"the self-check raised {type(error).__name__} ({str(error)[:200]})"
        wrong = [name for name in wanted | found if not agree(wanted.get(name), found.get(name))]
        if not wrong:
            return None
    return f"the fast path failed its self-check, with another {wrong[0]}"  # pyright: ignore[reportPossiblyUnboundVariable]


def _outcome(path: FastPath, compute: Callable[..., Any], seed: int) -> dict[str, Tensor]:
    gpus = [path.device.index or 0] if path.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[n] for n in gpus),
        ):
            generator.manual_seed(seed)
        args = path.sample()
        with at_minimum():  # so that a node's own J v is tried too
            observed = path.observe(compute(*args), *args)
        return {name: torch.as_tensor(value).detach().double() for name, value in observed.items()}


def agree(wanted: Tensor | None, found: Tensor | None) -> bool:
    if wanted is None or found is None or wanted.shape != found.shape:
        return False
    # `torch.get_float32_matmul_precision` raises once either of these has been set by its name.
    libraries: Any = torch.backends.cuda, torch.backends.mkldnn
    is_exact = all(each.matmul.fp32_precision in ("none", "ieee") for each in libraries)
    tolerance = _TOLERANCE * (1 if is_exact else 10)
    return bool((wanted - found).abs().max() <= tolerance * wanted.abs().max() + _NEGLIGIBLE)


@torch.no_grad()
def randomised(module: nn.Module) -> Any:
    """With random weights and statistics, as zeros and ones would hide a kernel's faults."""
    for parameter in module.parameters():
        parameter.normal_(0, parameter[0].numel() ** -0.5 / 2 if parameter.ndim > 1 else 0.1)
    for normalizer in (m for m in module.modules() if isinstance(m, Normalizer)):
        normalizer.mean.normal_()
        normalizer.variance.uniform_(0.02, 2)  # so that some observations are clipped
    return module


def random_steps(envs: int, length: int, *models: Any, like: Any = None) -> TensorDictBase:
    """Inputs for the models, with episodes that start here and there.

    A user's model has no memory, and its inputs are shaped as in the TensorDict `like`.
    """
    weight, shape = next(models[0].parameters()), (envs, length)
    steps = TensorDict({}, shape, device=weight.device)
    for model in models:
        for key, tail, choices in _inputs(model, like):
            values = weight.new_empty(*shape, *tail)
            if choices is None:  # a mask, which leaves each choice an option
                steps[key] = (values.uniform_() < 0.6).index_fill(-1, _firsts(model, weight), True)
            elif choices:
                steps[key] = (values.uniform_() * values.new_tensor(choices).view(tail)).long()
            else:
                steps[key] = values.normal_(0, 2)
        for entry in model.network.entries if isinstance(model, Actor | Critic) else ():
            if entry.starts:
                steps[entry.key] += steps[entry.key].new_tensor(entry.starts).view(entry.shape)
    steps["is_init"] = weight.new_empty(*shape, 1).uniform_() < 0.3
    for model in (each for each in models if isinstance(each, Actor | Critic)):
        for key, zeros in model.initial_state(envs * length).items():
            steps[key] = cleared(zeros.normal_().unflatten(0, shape), steps["is_init"])
    return steps


def _inputs(model: Any, like: Any) -> list[tuple[Any, Any, Any]]:
    """Each one's key, shape and `Entry.choices`, which is None for an action mask."""
    if not isinstance(model, Actor | Critic):
        given = {key: like[key] for key in model.in_keys}
        return [
            (key, value.shape[like.ndim :], () if value.is_floating_point() else None)
            for key, value in given.items()
        ]
    inputs = [(entry.key, entry.shape, entry.choices) for entry in model.network.entries]
    if isinstance(model, Actor) and model.takes_mask:
        return [*inputs, (model.head.mask_key, (sum(model.head.choices),), None)]
    return inputs


def _firsts(model: Any, like: Tensor) -> Tensor:
    """Where each of an actor's choices starts in its mask."""
    choices = model.head.choices if isinstance(model, Actor) else []
    return like.new_tensor([0, *accumulate(choices[:-1])], dtype=torch.int64)


def shapes(module: nn.Module) -> Hashable:
    """A key that changes with the kinds of layer, and with their shapes, types and devices."""
    return tuple(
        (type(m), *((p.shape, p.dtype, p.device) for p in m._parameters.values() if p is not None))
        for m in module.modules()
    )


def described(actor: Any) -> Hashable:
    """`shapes`, with all else that sets a built-in actor apart."""
    head = actor.head
    options = head.name, head.parts, head.mask_key, head.is_scaled, getattr(head, "squash", False)
    return shapes(actor), actor.network.entries, options
