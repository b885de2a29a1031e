"""One call of a stage as a graph: a pure function, on buffers of its own.

Each replay copies in the tensors that the call reads, copies back those that it writes in place,
and gives copies of those that it makes. So the caller may replace, keep or write to any tensor.
"""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import is_
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torchrl.modules.distributions import continuous

from ..check import Declined, agree
from . import replay
from .recording import Recorder
from .snapshot import Snapshot, builder, write
from .tape import Tape, View, as_bytes, default_generator, identity


class _Context(NamedTuple):
    objects: list[Any]
    buffers: Mapping[int, Tensor]
    copies: dict[Any, Any]


class Graph:
    """Built straight after a recorded call, whose results it must repeat, or be `Declined`."""

    def __init__(
        self, recorder: Recorder, snapshot: Snapshot, result: Any, device: torch.device
    ) -> None:
        tape, made = recorder.tape, {}
        outputs: list[tuple[View, Tensor]] = []

        def known(value: Any) -> Callable[[_Context], Any] | None:
            if (place := snapshot.places.get(id(value))) is not None:
                return partial(_object_at, place)
            if isinstance(value, Tensor):
                outputs.append((view := recorder.view_of(value), value.detach()))
                return partial(_tensor_at, view, id(value))
            return None

        self._result = builder(result, known, made)
        changes = snapshot.changes()
        self._changes = [(place, builder(slots, known, made)) for place, slots in changes]
        self._fixed, self._written = tape.fixed, sorted(tape.written.intersection(tape.given))
        self._own = {buffer: start.clone() for buffer, start in tape.given.items()}
        wanted = {view.buffer for view, _ in outputs}.difference(tape.given, tape.fixed)
        self._constants = tape.constants()  # a graph knows only their addresses
        self.operators = len(tape.steps)
        self._code = Definitions(recorder.modules, snapshot)

        generators = [generator for generator, _ in tape.generators.values()]
        ends = [generator.get_state() for generator in generators]
        try:
            play = partial(tape.play, self._own, wanted)
            with _repeatably():
                self._replay = replay.captured(play, device, _registered(generators, device))
            _copy([*self._own.values()], [*tape.given.values()])
            for generator, start in tape.generators.values():
                generator.set_state(start)
            with replay.exclusively:
                self._check(tape, snapshot, outputs, self._replay())
            if not all(g.get_state().equal(end) for g, end in zip(generators, ends, strict=True)):
                raise Declined("its graph failed its self-check, with other random draws")
        finally:
            for generator, end in zip(generators, ends, strict=True):
                generator.set_state(end)
            tape.given = {}

    @property
    def is_current(self) -> bool:
        return self._code.are_unchanged()

    def run(self, snapshot: Snapshot) -> Any:
        """What the call would return, with the same effects and random draws."""
        given = {buffer: as_bytes(snapshot.storages[buffer]) for buffer in self._own}
        with replay.exclusively:
            _copy([*self._own.values()], [*given.values()])
            made = {b: as_bytes(t.untyped_storage()).clone() for b, t in self._replay().items()}
            _copy([given[b] for b in self._written], [self._own[b] for b in self._written])
        torch.autograd.graph.increment_version(snapshot.tensors_in(self._written))
        context = _Context(snapshot.objects, given | made | self._fixed, {})
        for place, slots in self._changes:
            write(snapshot.objects[place], slots(context))
        return self._result(context)

    def _check(
        self,
        tape: Tape,
        snapshot: Snapshot,
        outputs: list[tuple[View, Tensor]],
        made: Mapping[int, Tensor],
    ) -> None:
        after = tape.given | {buffer: self._own[buffer] for buffer in self._written}
        buffers = {**after, **made, **tape.fixed}
        pairs = [("a result", *pair) for pair in outputs]
        for buffer in after:
            for tensor in snapshot.tensors_in([buffer]):
                name = snapshot.outline.path(snapshot.places[id(tensor)])
                pairs.append((name, View.like(tensor, buffer), tensor.detach()))
        for name, view, wanted in pairs:
            if not _matches(wanted, view.of(buffers[view.buffer])):
                raise Mismatch(f"its graph failed its self-check, in {name}")


class Mismatch(Declined):
    """It may be chance, as a few CUDA kernels add in no fixed order."""


class Definitions:
    """The modules and classes of sparsefly that a call went through, and its objects' classes."""

    def __init__(self, names: set[str], snapshot: Snapshot) -> None:
        modules = [sys.modules[name] for name in names if name.startswith("sparsefly.")]
        kinds = {type(each) for each in snapshot.objects}
        for module in modules:
            classes = (each for each in vars(module).values() if isinstance(each, type))
            kinds.update(kind for kind in classes if kind.__module__ == module.__name__)
        bases = {base for kind in kinds for base in kind.__mro__ if base.__module__ != "builtins"}
        self._saved = [(vars(each), dict(vars(each))) for each in (*modules, *bases)]

    def are_unchanged(self) -> bool:
        for now, saved in self._saved:
            if not all(map(is_, now.values(), saved.values())) or len(now) != len(saved):
                # Python notes things of its own in a namespace, such as on copying an instance.
                for name in {*now, *saved}:
                    is_note = name.startswith("__") and not callable(now.get(name))
                    if now.get(name) is not saved.get(name) and not is_note:
                        return False
        return True


@contextmanager
def recording(snapshot: Snapshot, device: torch.device) -> Iterator[Recorder]:
    def states() -> Any:
        numpy: Any = np.random.get_state()
        return random.getstate(), numpy[1].tobytes(), numpy[2]

    before = states()
    # TorchRL's `TanhNormal` asks this, and reads its bounds unless it is being captured.
    told = patch.object(continuous, "safe_is_current_stream_capturing", lambda: True, create=True)
    with told, _repeatably(), Recorder(snapshot.storages, device) as recorder:
        yield recorder
    if states() != before:
        recorder.obstacle = recorder.obstacle or "it draws from Python's or NumPy's generator"


@contextmanager
def _repeatably() -> Iterator[None]:
    """So that two calls on a GPU give the same tape, and a graph the same sums.

    Autograd runs the nodes of greatest number first, and each thread counts on its own, so with a
    thread for the GPU a double backward has no fixed order. Nor have some of cuDNN's sums in a
    convolution's gradient, whose rounding an update's later steps enlarge.
    """
    cudnn: Any = torch.backends.cudnn
    before, cudnn.deterministic = cudnn.deterministic, True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        cudnn.deterministic = before


def _registered(generators: list[torch.Generator], device: torch.device) -> list[torch.Generator]:
    """A graph takes up the default generator unasked."""
    return [each for each in generators if identity(each) != identity(default_generator(device))]


def _object_at(place: int, context: _Context) -> Any:
    return context.objects[place]


def _tensor_at(view: View, name: int, context: _Context) -> Tensor:
    if name not in context.copies:
        context.copies[name] = view.of(context.buffers[view.buffer])
    return context.copies[name]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def _matches(wanted: Tensor, found: Tensor) -> bool:
    if wanted.equal(found):
        return True
    if not wanted.is_floating_point():
        return False
    finite = wanted.isfinite()
    return finite.equal(found.isfinite()) and agree(wanted.where(finite, 0), found.where(finite, 0))
