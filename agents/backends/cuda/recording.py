"""Writes a tape of the operators that a call runs, or finds why a graph could not hold them."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tag, Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ..check import Declined
from .operators import aten, reads_device, without_reads, written_tensors
from .tape import (
    Constant,
    Step,
    Tape,
    View,
    as_bytes,
    default_generator,
    identity,
    is_ordinary,
    leaves,
    mapped,
)

_FRAMEWORKS = ("torch", "tensordict", "torchrl", "contextlib", "functools")


class Recorder(TorchDispatchMode):
    """Fills `tape` as a call runs. The call goes on unharmed even if it can't be recorded."""

    only_watches = True  # so fast paths go on serving

    def __init__(self, given: Sequence[UntypedStorage], device: torch.device) -> None:
        super().__init__()
        self.tape, self._device, self._given = Tape(), device, given
        self.obstacle: str | None = None
        self.modules: set[str] = set()
        """Those whose code led to an operator."""
        self._buffers = {storage._cdata: index for index, storage in enumerate(given)}
        self._made_on_host: set[int] = set()
        self._addresses: list[StorageWeakRef] = []  # which keep a freed storage's from being reused

    def refuse(self, what: str, why: str) -> None:
        self.obstacle = self.obstacle or f"{what}{self._place()} {why}"

    def view_of(self, tensor: Tensor) -> View:
        if tensor.device != self._device:
            raise Declined(f"involves a tensor on {tensor.device}")
        if not is_ordinary(tensor):
            raise Declined("involves a sparse, conjugated or subclassed tensor")
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(storage._cdata)) is None:
            self.tape.fixed[buffer := self._number(storage)] = as_bytes(storage)
        elif buffer < len(self._given) and buffer not in self.tape.given:
            self.tape.given[buffer] = as_bytes(storage).clone()
        return View.like(tensor, buffer)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle or func.namespace == "profiler" or func.is_view:
            if func is aten.lift_fresh.default and not self.obstacle:
                self._guarded(func, self._lift, args[0])
            return func(*args, **kwargs)
        finish = self._guarded(func, self._begin, func, args, kwargs)
        result = func(*args, **kwargs)
        if finish is not None:
            self._guarded(func, finish, result)
        return result

    def _guarded(self, func: Any, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Declined as declined:
            self.refuse(str(func), declined.args[0])
        except Exception as error:
            self.refuse(str(func), f"can't be recorded ({str(error)[:200]})")

    def _lift(self, tensor: Tensor) -> None:
        """As `torch.tensor` and `torch.from_numpy` give."""
        storage = tensor.untyped_storage()
        if tensor.device != self._device:
            self._note_on_host(tensor)
        elif storage._cdata not in self._buffers:
            made = View.like(contents := as_bytes(storage), self._number(storage))
            self._add(aten.clone.default, [Constant(contents, self._device)], {}, [made])

    def _begin(self, func: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Note what an operator takes, before it can change that. Returns what notes its result."""
        if Tag.inplace_view in func.tags and func.overloadpacket is not aten.resize_:
            return None
        tensors = list(leaves((args, kwargs), Tensor))
        target = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        is_random = Tag.nondeterministic_seeded in func.tags
        if target.type != self._device.type and all(map(self._is_made_on_host, tensors)):
            if is_random:
                raise Declined(f"draws on {target}")
            return self._note_on_host  # arithmetic on constants gives a constant
        if reads_device(func, args):
            raise Declined("reads the device")
        noted = mapped((args, kwargs), self._argument)
        written = [(t, t.untyped_storage().nbytes()) for t in written_tensors(func, args, kwargs)]
        self.tape.written.update(self.view_of(tensor).buffer for tensor, _ in written)
        if not self.tape.written.isdisjoint(self.tape.fixed):
            raise Declined("writes to a tensor that is kept out of sight")
        if is_random:
            own = next(leaves((args, kwargs), torch.Generator), None)
            generator = own or default_generator(self._device)
            if identity(generator) not in self.tape.generators:
                self.tape.generators[identity(generator)] = generator, generator.get_state()

        def finish(result: Any) -> None:
            if any(tensor.untyped_storage().nbytes() != size for tensor, size in written):
                raise Declined("resizes a tensor")
            results = list(map(self._result, leaves(result, Tensor)))
            if written or any(results) or result is None:  # the last is an assertion
                self._add(without_reads(func, args) or func, noted[0], noted[1], results)
            elif not results and func.namespace not in ("aten", "prim"):
                raise Declined("reads the device")

        return finish

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_constant = self._is_made_on_host(value)
        return Constant(value, self._device) if is_constant else self.view_of(value)

    def _result(self, tensor: Tensor) -> View | None:
        is_new = is_ordinary(tensor) and tensor.untyped_storage()._cdata not in self._buffers
        if is_new:
            self._number(tensor.untyped_storage())
        view = self.view_of(tensor)
        return view if is_new else None

    def _add(self, operator: Any, args: Any, kwargs: Any, results: list[View | None]) -> None:
        self.tape.steps.append(Step(operator, args, kwargs, results, torch.is_grad_enabled()))
        self.tape.places.append(self._place())

    def _number(self, storage: UntypedStorage) -> int:
        self._addresses.append(StorageWeakRef(storage))
        return self._buffers.setdefault(storage._cdata, len(self._buffers))

    def _note_on_host(self, result: Any) -> None:
        for tensor in leaves(result, Tensor):
            self._addresses.append(StorageWeakRef(tensor.untyped_storage()))
            self._made_on_host.add(tensor.untyped_storage()._cdata)

    def _is_made_on_host(self, tensor: Tensor) -> bool:
        is_away = tensor.device != self._device
        return is_away and tensor.untyped_storage()._cdata in self._made_on_host

    def _place(self) -> str:
        """The line that led to this operator."""
        frame, place = sys._getframe(), ""
        while frame and (name := frame.f_globals.get("__name__", "")) != f"{__package__}.graphs":
            self.modules.add(name)
            if not (place or _is_machinery(name)):
                place = _named(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return place


def recorder() -> Recorder | None:
    """The one that is recording now."""
    return next((m for m in _get_current_dispatch_mode_stack() if isinstance(m, Recorder)), None)


@cache
def _is_machinery(module: str) -> bool:
    is_ours = module.startswith(f"{__package__}.") or module.endswith(".natural.unfused")
    return is_ours or module.partition(".")[0] in _FRAMEWORKS


@cache
def _named(file: str, line: int) -> str:
    return f" ({Path(file).name}:{line})"
