"""Works out what else must shrink when a layer loses units, and tries the result first."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .cuts import Cut, apply_cuts, silence
from .dependencies import DependencyGraph
from .layer_specs import Units, spec_of
from .sandbox import sandbox
from .trace import Activation, Trace


class Planner:
    """Follows units through `model`, in evaluation and in training mode. Changes nothing."""

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        self.model, self.example_inputs = model, example_inputs
        self.names = {module: name for name, module in model.named_modules()}
        self.specs = [spec for module in self.names if (spec := spec_of(module))]
        self.numbers: dict[Units, Tensor] = {}
        count = 1
        for units in (units for spec in self.specs for units in spec.sides):
            self.numbers[units] = torch.arange(count, count + units.size, device="cpu")
            count += units.size
        self.graph = DependencyGraph()
        self.traces: dict[bool, Trace] = {}
        failures = []
        for training in (False, True):
            try:
                with sandbox(model):
                    self.traces[training] = self._trace(training, self.numbers, self.graph, {})
            except Exception as error:  # one mode may need more inputs, such as targets
                failures.append(error)
        if not self.traces:
            raise ValueError(f"the model fails on example_inputs: {failures[0]}") from failures[0]

    def plan(self, request: Cut) -> list[Cut]:
        """All the cuts that `request` entails, or a ValueError that says why it can't be met."""
        name = self.names[request.units.layer]
        refusal = f"can't remove these units of {name!r}"
        if not any(request.units.layer in trace.called for trace in self.traces.values()):
            raise ValueError(f"{refusal}: the model does not call that layer on example_inputs")
        coupled = list(self.graph.reach(self.numbers[request.units][~request.keep].tolist()))
        if obstacles := [label for label in coupled if label < 0]:
            raise ValueError(f"{refusal}: they {self.graph.reason(obstacles[0])}")
        removed = torch.tensor(coupled, dtype=torch.long, device="cpu")
        keeps = {units: ~torch.isin(numbers, removed) for units, numbers in self.numbers.items()}
        cuts = [Cut(units, keep) for units, keep in keeps.items() if not keep.all()]
        for units, keep in reversed(cuts):
            if not keep.any():
                emptied = f"{self.names[units.layer]!r} would lose all its {units.size_names[0]}"
                raise ValueError(f"{refusal}: {emptied}")
        try:
            equivalent = self._is_equivalent(cuts, keeps, removed)
        except Exception as error:
            raise ValueError(
                f"{refusal}: the smaller model fails, perhaps on a size that is written into its "
                f"forward method: {error}"
            ) from error
        if not equivalent:
            raise ValueError(
                f"{refusal}: the smaller model would compute something else, because its forward "
                "method depends on the number or the positions of the units"
            )
        return cuts

    def _is_equivalent(
        self, cuts: Sequence[Cut], keeps: Mapping[Units, Tensor], removed: Tensor
    ) -> bool:
        """Whether the smaller model is wired like the old one, and equals it when silenced."""
        numbers = {units: self.numbers[units][keep] for units, keep in keeps.items()}
        graph = DependencyGraph(self.graph.obstacles)
        for training, original in self.traces.items():
            kept_state = {place: keeps[units] for place, units in original.states.items()}
            with sandbox(self.model):
                silence(cuts)
                expected = self._trace(training, self.numbers, DependencyGraph(), {})
            with sandbox(self.model):
                apply_cuts(cuts)
                found = self._trace(training, numbers, graph, kept_state)
            if not _agree(expected, found, removed):
                return False
        # Equal values alone prove little where the example leaves many units at zero.
        return not self.graph.broken_in(graph, set(removed.tolist()))

    def _trace(
        self,
        training: bool,
        numbers: Mapping[Units, Tensor],
        graph: DependencyGraph,
        kept_state: Mapping[int, Tensor],
    ) -> Trace:
        trace = Trace(self.specs, numbers, graph)
        trace.run(self.model, self.example_inputs, kept_state, training)
        return trace


def _agree(old: Trace, new: Trace, removed: Tensor) -> bool:
    if (len(old.scalars), len(old.activations)) != (len(new.scalars), len(new.activations)):
        return False
    pairs = zip(old.activations, new.activations, strict=True)
    return np.allclose(old.scalars, new.scalars, 1e-5, 0, equal_nan=True) and all(
        _close(before, after.values, removed) for before, after in pairs
    )


def _close(old: Activation, new: Tensor, removed: Tensor) -> bool:
    expected = old.values[~torch.isin(old.labels, removed)]
    if expected.numel() != new.numel():
        return False
    if not new.is_floating_point() or not new.numel():
        return True  # rounding may tip an argmax
    # Loose, because sums run in another order, and in reduced precision on some devices.
    tolerance = 10 * torch.finfo(new.dtype).eps ** 0.5
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(new.flatten(), expected, 0, tolerance * max(scale, 1e-3), equal_nan=True)
