"""Decides, at each call of a stage on a GPU, whether a graph takes it.

Calls are alike if their `Snapshot`s have the same key. The first of a kind runs as it is, which
fills caches and an optimiser's state. The next two run under a `Recorder`. If their tapes are the
same, a `Graph` is captured from the second, and must repeat its results. It serves the rest.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..check import Declined
from ..guards import require_plain_torch
from .graph import Graph, Mismatch, recording
from .recording import recorder
from .snapshot import Outline, Snapshot
from .tape import Tape

_REMEMBERED = 8  # calls of a stage. A graph that served none of them is freed
_WORTHWHILE = 16  # replays, with fewer of which a stage waits twice as long to record again


class _Kind:
    """Calls that are alike."""

    def __init__(self, outline: Outline, settings: Any) -> None:
        self.outline, self.settings = outline, settings
        self.calls = self.replays = self.mismatches = 0
        self.tape: Tape | None = None
        self.graph: Graph | None = None
        self.fault: str | None = None


class Stage:
    def __init__(self, patience: int) -> None:
        self.captures = self.replays = 0
        self.operators = 0
        """In the latest graph."""
        self._recent: deque[_Kind] = deque()
        self._patience = self._least_patience = patience
        self._strangers = 0

    def serve(
        self,
        call: Callable[[], Any],
        snapshot: Snapshot,
        device: torch.device,
        report: Callable[[str | None], None],
    ) -> Any:
        kind = self._kind_of(snapshot, report)
        if kind.graph is not None:
            kind.replays, self.replays = kind.replays + 1, self.replays + 1
            report(None)
            return kind.graph.run(snapshot)
        if kind.fault or kind.calls <= self._patience:
            return call()
        with recording(snapshot, device) as watched:
            result = call()
        earlier, kind.tape = kind.tape, watched.tape
        try:
            if watched.obstacle:
                raise Declined(watched.obstacle)
            if earlier is not None:
                watched.tape.require_same(earlier)
                kind.graph, kind.tape = Graph(watched, snapshot, result, device), None
                self.captures, self.operators = self.captures + 1, kind.graph.operators
        except Mismatch as mismatch:
            kind.mismatches += 1
            kind.fault = mismatch.args[0] if kind.mismatches > 1 else None
        except Declined as declined:
            kind.fault = declined.args[0]
        except Exception as error:
            kind.fault = f"its capture raised {type(error).__name__} ({str(error)[:200]})"
            if isinstance(error.__context__, Declined):  # ending a spoilt capture raises again
                kind.fault = error.__context__.args[0]
        watched.tape.given = {}
        if kind.fault:
            kind.tape = None
            report(kind.fault)
        return result

    def _kind_of(self, snapshot: Snapshot, report: Callable[[str | None], None]) -> _Kind:
        outline, settings, recent = snapshot.outline, _settings(), self._recent
        alike = (
            k for k in reversed(recent) if k.settings == settings and k.outline.key == outline.key
        )
        kind = next(alike, None)
        if kind is None or not (kind.graph is None or kind.graph.is_current):
            kind, self._strangers = _Kind(outline, settings), self._strangers + 1
            if self._strangers == _REMEMBERED + 2:
                report(f"{outline.difference(recent[-1].outline)} changes from call to call")
        else:
            self._strangers = 0
        kind.calls += 1
        recent.append(kind)
        if len(recent) > _REMEMBERED and (old := recent.popleft()) not in recent:
            if old.replays >= _WORTHWHILE:
                self._patience = self._least_patience
            elif old.tape or old.graph:
                self._patience *= 2
        return kind


class Graphs:
    is_unwatched = True  # a user's code may reach it, through the trainer

    def __init__(self, patience: int = 1) -> None:
        """`patience` is how many calls of a kind run before one is recorded."""
        self.stages: dict[str, Stage] = defaultdict(partial(Stage, patience))

    def serve(
        self,
        name: str,
        plain: Callable[..., Any],
        args: tuple[Any, ...],
        device: torch.device,
        report: Callable[[str | None], None],
    ) -> Any:
        if recorder() is not None:
            return plain(*args)
        with _numbers_as_tensors(args, device) as lifted:
            try:
                require_plain_torch(device)
                if torch.is_inference_mode_enabled():
                    raise Declined("inference mode is on")
                if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
                    raise Declined("all optimisers have a hook")
                snapshot = Snapshot(lifted, device)
            except Declined as declined:
                report(declined.args[0])
            except Exception as error:
                report(f"watching its objects raised {type(error).__name__} ({str(error)[:200]})")
            else:
                return self.stages[name].serve(lambda: plain(*lifted), snapshot, device, report)
        return plain(*args)

    def __reduce__(self) -> Any:
        return Graphs, ()  # a copy captures anew


@contextmanager
def _numbers_as_tensors(args: tuple[Any, ...], device: torch.device) -> Iterator[tuple[Any, ...]]:
    """The float arguments, and for a while an agent's learning rates, which a graph then reads."""

    def lifted(value: Any) -> Any:
        is_number = isinstance(value, float)
        return torch.full((), value, dtype=torch.float32, device=device) if is_number else value

    groups = [g for each in getattr(args[0], "optimizers", ()) for g in each.param_groups]
    groups = [g for g in groups if "betas" in g and (g.get("fused") or g.get("capturable"))]
    saved = [(group, dict(group), lifted(group["lr"])) for group in groups]
    try:
        for group, _, rate in saved:
            group["lr"] = rate
            for record in ("decayed", "initial_lr"):  # of `Agent.decay_rates`
                group.pop(record, None)
        yield tuple(map(lifted, args))
    finally:
        for group, before, rate in saved:
            changed = {name: value for name, value in group.items() if value is not rate}
            group.clear()
            group.update(before | changed)


def _settings() -> tuple[Any, ...]:
    """Those of torch that choose kernels."""
    cudnn: Any = torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        *(cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision),
    )
