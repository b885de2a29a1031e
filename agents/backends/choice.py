"""The one place that decides what computes each stage."""

import logging
from collections.abc import Callable, Hashable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from ..seam import using
from . import mirrored
from .check import Declined, FastPath, difference
from .cuda.graphs import Graphs
from .cuda.products import product

# What a run calls each stage, and its fast path. Importing one is what loads Numba.
_STAGES = {
    "acting": ("Acting", "acting", "Acting"),
    "ppo": ("PPO's update", "cpu.epochs", "PPOEpochs"),
    "estimates": ("Estimating advantages", "cpu.learning", "PPOLearning"),
    "critic": ("Fitting the critic", "cpu.epochs", "CriticEpochs"),
    "outputs": ("A network", "cpu.outputs", "ChainOutputs"),
    "value": ("The critic", "cpu.outputs", "ChainValues"),
    "layers": ("A chain of sparse layers", "cpu.sparse_chain", "SparseChain"),
    "layer": ("A tanh", "cpu.outputs", "CompiledTanh"),
    "cell": ("The memory", "cell_node", "WrittenOutCell"),
    "fisher": ("The Fisher product", "linearization", "WrittenOutFisher"),
    "sparse": ("The sparse product", "cpu.sparse", "CompiledProducts"),
    # Envs keep their own fast paths, and report here.
    "task": ("The env's step",),
}
# Stages that hold others, which a graph captures whole.
_GRAPHED = {
    "rollout": "The rollout",
    "episodes": "Counting episodes",
    "learning": "PPO's update",
    "proposal": "TRPO's step",
    "trial": "TRPO's line search",
    "product": "A repeated Fisher product",
}
_WITHOUT_GRAPHS = {"learning": "estimates"}
_log = logging.getLogger("sparsefly")


class Backend:
    """Serves each stage by its fast path if that applies and agrees with the plain code.

    Whether it applies is asked at every call, so the answer follows whatever a user does in the
    middle of a run. Agreement is tested once for each set of shapes.
    """

    def __init__(self, is_eager: bool = False, device: torch.device | None = None) -> None:
        """Only with a `device` does it capture graphs."""
        self.is_eager, self.graphs = is_eager, Graphs()
        can_capture = not is_eager and device is not None and device.type in ("cuda", "cpu")
        self._like = torch.empty(0, device=device) if can_capture else None
        self.notes: list[str] = []
        """Why a stage has not been served by its fastest form."""
        self._has_served = False
        self._verdicts: dict[Hashable, str | None] = {}

    @property
    def has_graphs(self) -> bool:
        """On CUDA, and on the CPU in a rehearsal."""
        return self._like is not None and not self._like.is_cpu

    def serve(self, name: str, plain: Callable[..., Any], *args: Any) -> Any:
        if name == "product" and not self.is_eager:
            return product(plain, args[0], args[1], partial(self.report, name))
        if name in _WITHOUT_GRAPHS and not self.has_graphs:
            name = _WITHOUT_GRAPHS[name]
        if name in _GRAPHED:
            if self._like is None or not self.has_graphs:
                return plain(*args)
            return self.graphs.serve(
                name, plain, args, self._like.device, partial(self.report, name)
            )
        path = None if self.is_eager else self._choose(name, plain, args)
        return plain(*args) if path is None else path.run()

    def report(self, stage: str, reason: str | None) -> None:
        """The fast path served, or for that reason it did not."""
        if reason is None:
            self._has_served = True
            return
        note = f"{_GRAPHED.get(stage) or _STAGES[stage][0]} runs on the plain code: {reason}"
        if not (self.is_eager or note in self.notes):
            self.notes.append(note)
            _log.warning("%s", note)

    def name(self, device: torch.device) -> str:
        """What has served so far."""
        if not self._has_served:
            return "eager"
        return ("numba" if device.type == "cpu" else device.type) + "+eager" * bool(self.notes)

    def _choose(self, name: str, plain: Callable[..., Any], args: Any) -> FastPath | None:
        try:
            path = _load(name)(*args)
            mirrored.require_unchanged(path.mirrors)
        except Declined as declined:
            if declined.args and not (name == "acting" and self.has_graphs):  # a graph holds it
                self.report(name, declined.args[0])
            return None
        if (key := (name, path.key)) not in self._verdicts:
            with using(Backend(is_eager=True)):
                self._verdicts[key] = difference(path, plain)
        self.report(name, self._verdicts[key])
        return None if self._verdicts[key] else path


@cache
def _load(name: str) -> Callable[..., FastPath]:
    _, module, kind = _STAGES[name]
    try:
        return getattr(import_module(f".{module}", __package__), kind)
    except Exception as error:  # importing compiles some
        reason = f"its kernels can't be loaded ({error})"

    def decline(*_: Any) -> FastPath:
        raise Declined(reason)

    return decline
