"""One step of a policy, as files that run without sparsefly."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from ...agents.checks import checked
from ...agents.networks.modules import Actor
from ..policy_step import PolicyStep
from ..runs.folder import StrPath
from . import c, graphs

_TOLERANCE = 1e-3  # float32 sums in another order differ by far less, and a wrong graph by more
_CHECKED_ENVS, _CHECKED_STEPS = 5, 8
_GRAPHS = {"torch": ("policy.pt2", graphs.as_torch), "onnx": ("policy.onnx", graphs.as_onnx)}


class Exported(NamedTuple):
    files: dict[Path, float | None]  # with the largest error of each, or None if it was not run
    inputs: dict[str, tuple[int, ...]]  # in order, with their shapes after the batch axis
    outputs: list[str]
    batch: int | None  # the one size that it takes, or None for any


@checked
def export_policy(
    actor: Any,
    folder: StrPath,
    *,
    env: EnvBase | None = None,
    format: Literal["torch", "onnx", "c"] | None = None,
) -> Exported:
    """Write `policy.pt2` and `policy.onnx`, or the files of `format`, checked against `actor`.

    They map raw observations and recurrent state to the likeliest actions and the next state. An
    actor of your own needs its `env`, for the shapes of its inputs and the bounds of its actions.
    "c" gives `policy.c` and `policy.h` for a built-in actor, which are checked if there is a `cc`.
    """
    formats = [format] if format else list(_GRAPHS)
    if "onnx" in formats and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ImportError("ONNX needs the export extra: install it, or add --format torch")
    if format == "c" and not isinstance(actor, Actor):
        raise ValueError(
            f"C needs a built-in actor, not a {type(actor).__name__}. Export to torch or onnx"
        )
    folder, files = Path(folder).expanduser(), {}

    def write(contents: dict[str, bytes], error: float | None) -> None:
        if error is not None and not error < _TOLERANCE:
            raise ValueError(f"{min(contents)} was not written: it is off by up to {error:.2g}")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
            files[folder / name] = error

    # The exporters remark on their own internals, and the result is checked anyway.
    with _likeliest_actions(), warnings.catch_warnings(action="ignore"):
        step = PolicyStep(copy.deepcopy(actor).cpu(), env)
        if format == "c":
            translation, batch = c.translate(step), 1
            compiled, live = c.compiled(translation), torch.as_tensor(translation.live)
            write(translation.files, largest_error(step, compiled, live=live) if compiled else None)
        else:
            program, batch = graphs.trace(step)
            for name, convert in map(_GRAPHS.__getitem__, formats):
                content, converted = convert(program, step.input_names, step.output_names)
                write({name: content}, largest_error(step, converted, batch or _CHECKED_ENVS))
        shapes = [tuple(example.shape[1:]) for example in step.examples(1)]
    inputs = dict(zip(step.input_names, shapes, strict=True))
    return Exported(files, inputs, step.output_names, batch)


@contextmanager
def _likeliest_actions() -> Iterator[None]:
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)  # it branches on values, which no graph can
    try:
        with torch.random.fork_rng([]), set_exploration_type(ExplorationType.DETERMINISTIC):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        Distribution.set_default_validate_args(validates)


@torch.no_grad()
def largest_error(
    step: PolicyStep, converted: graphs.Step, rows: int = _CHECKED_ENVS, live: Tensor | None = None
) -> float:
    """How far `converted` is from the actor, over a few steps with the state carried on.

    `live` flags the entries of the state, all side by side, that `converted` computes.
    """
    state, errors = step.examples(rows)[len(step.senses) :], []
    for _ in range(_CHECKED_STEPS):
        inputs = *step.examples(rows)[: len(step.senses)], *state
        truth = step.by_calling(*inputs)
        state = truth[len(step.action_keys) :]
        pairs = zip(converted(*inputs), map(Tensor.double, truth), strict=True)
        error = torch.cat([((a - b).abs() / (1 + b.abs())).reshape(rows, -1) for a, b in pairs], 1)
        if live is not None:
            error[:, error.shape[1] - len(live) :] *= live
        errors.append(error.max())
    return float(torch.stack(errors).max())
