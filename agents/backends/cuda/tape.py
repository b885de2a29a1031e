"""The operators that a call runs, recorded so that they can run again without its Python.

A tape knows memory as a CUDA graph does. A tensor is a `View` of a numbered buffer, so views cost
no step, and a backward pass is no different from a forward one. A graph is captured from the tape,
and so no code of a user's, no autograd and no optimiser ever runs inside a capture.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ..check import Declined

aten: Any = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FRAMEWORKS = ("torch", "tensordict", "torchrl", "contextlib", "functools")


class View(NamedTuple):
    buffer: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def like(cls, tensor: Tensor, buffer: int) -> "View":
        return cls(buffer, *_layout(tensor))

    def of(self, base: Tensor) -> Tensor:
        """On the memory of `base`. No kernel runs."""
        if base.dtype is self.dtype:
            return base.as_strided(self.shape, self.stride, self.offset)
        empty = base.new_empty(0, dtype=self.dtype)
        return empty.set_(base.untyped_storage(), self.offset, self.shape, self.stride)


class Constant:
    """Made from Python's data. A graph can't copy from the host, so it is uploaded once."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self.tensor = tensor.detach().to(device, copy=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.tensor.equal(other.tensor)


class Step(NamedTuple):
    operator: Any
    args: Any
    kwargs: Any
    results: list[View | None]  # None where it gives no new buffer
    has_grad: bool  # a few kernels keep more for a backward pass


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.places: list[str] = []  # in the source, for each step
        self.given: dict[int, Tensor] = {}
        """The caller's buffers that it uses, each with a copy of what it held at the start."""
        self.written: set[int] = set()
        self.fixed: dict[int, Tensor] = {}
        """Buffers that it only reads and the caller doesn't know, such as cached tables."""
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}  # with their first states

    def play(self, given: Mapping[int, Tensor], wanted: Collection[int]) -> dict[int, Tensor]:
        """Run the steps on the `given` buffers, and return the `wanted` ones."""
        buffers, last_uses = {**given, **self.fixed}, self._last_uses()

        def real(value: Any) -> Any:
            if type(value) is View:
                return value.of(buffers[value.buffer])
            return value.tensor if type(value) is Constant else value

        for step, place, done in zip(self.steps, self.places, last_uses, strict=True):
            try:
                with torch.set_grad_enabled(step.has_grad):
                    found = step.operator(*_mapped(step.args, real), **_mapped(step.kwargs, real))
            except Exception as error:
                what = f"{step.operator}{place} can't be captured"
                raise Declined(f"{what} ({str(error).strip()[:200]})") from None
            for view, tensor in zip(step.results, _leaves(found, Tensor), strict=True):
                if view is not None:
                    if _layout(tensor) != view[1:]:
                        raise Declined(f"{step.operator}{place} lays its result out differently")
                    buffers[view.buffer] = tensor
            for buffer in done:  # or a graph would hold every temporary at once
                if buffer not in wanted:
                    del buffers[buffer]
        return {buffer: buffers[buffer] for buffer in wanted}

    def constants(self) -> list[Constant]:
        return [each for step in self.steps for each in _leaves(step[1:3], Constant)]

    def require_same(self, earlier: "Tape") -> None:
        """Whatever differs between two calls would stay as it was in one of them."""
        rebound = {
            buffer
            for buffer, tensor in self.fixed.items()
            if tensor.data_ptr() != earlier.fixed.get(buffer, tensor).data_ptr()
        }
        for step, other, place in zip(self.steps, earlier.steps, self.places, strict=False):
            views = list(_leaves(step[1:4], View))
            if step.operator != other.operator or views != list(_leaves(other[1:4], View)):
                raise Declined(f"its operators differ between calls, from {step.operator}{place}")
            if rebound.intersection(view.buffer for view in views):
                raise Declined(f"{step.operator}{place} reads a tensor that is replaced unseen")
            if _mapped(step[1:3], _comparable) != _mapped(other[1:3], _comparable):
                raise Declined(f"{step.operator}{place} takes other numbers from Python each call")
        if len(self.steps) != len(earlier.steps) or rebound:
            raise Declined("its operators differ between calls")

    def _last_uses(self) -> list[list[int]]:
        last = {v.buffer: n for n, step in enumerate(self.steps) for v in _leaves(step[1:4], View)}
        found: list[list[int]] = [[] for _ in self.steps]
        for buffer, index in last.items():
            found[index].append(buffer)
        return found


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
        tensors = list(_leaves((args, kwargs), Tensor))
        target = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        is_random = Tag.nondeterministic_seeded in func.tags
        if target.type != self._device.type and all(map(self._is_made_on_host, tensors)):
            if is_random:
                raise Declined(f"draws on {target}")
            return self._note_on_host  # arithmetic on constants gives a constant
        if reads_device(func, args):
            raise Declined("reads the device")
        noted = _mapped((args, kwargs), self._argument)
        written = [(t, t.untyped_storage().nbytes()) for t in _written(func, args, kwargs)]
        self.tape.written.update(self.view_of(tensor).buffer for tensor, _ in written)
        if not self.tape.written.isdisjoint(self.tape.fixed):
            raise Declined("writes to a tensor that is kept out of sight")
        if is_random:
            own = next(_leaves((args, kwargs), torch.Generator), None)
            generator = own or default_generator(self._device)
            if identity(generator) not in self.tape.generators:
                self.tape.generators[identity(generator)] = generator, generator.get_state()

        def finish(result: Any) -> None:
            if any(tensor.untyped_storage().nbytes() != size for tensor, size in written):
                raise Declined("resizes a tensor")
            results = list(map(self._result, _leaves(result, Tensor)))
            if written or any(results) or result is None:  # the last is an assertion
                self._add(_without_reads(func, args) or func, noted[0], noted[1], results)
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
        for tensor in _leaves(result, Tensor):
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


def reads_device(func: Any, args: Any) -> bool:
    """Whether the host needs a tensor's values, for the operator's result or for its shape."""
    if _without_reads(func, args):
        return False
    if func.overloadpacket in _INDEXING:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _leaves(args[1], Tensor))
    return Tag.data_dependent_output in func.tags or Tag.dynamic_output_shape in func.tags


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its memory and its layout say all about it."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_dense and not (is_wrapper or tensor.is_conj() or tensor.is_neg())


def default_generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def identity(generator: Any) -> int:
    """One generator may come as several Python objects."""
    return generator._cdata


def _without_reads(func: Any, args: Any) -> Callable[..., Tensor] | None:
    """The same operator in another form, for two that torch's distributions use."""
    if func is aten.normal.Tensor_Tensor:  # which reads σ, to see that it is not negative
        return _normal
    if func in (aten.index_put.default, aten.index_put_.default) and not any(args[3:]):
        (mask, *others), value = args[1:3]
        if not others and mask.dtype is torch.bool and value.ndim == 0:  # x[mask] = number
            return _fill if func is aten.index_put_.default else _filled
    return None


def _filled(tensor: Tensor, indices: list[Tensor], value: Tensor, *_: Any) -> Tensor:
    return _fill(tensor.clone(), indices, value)


def _fill(tensor: Tensor, indices: list[Tensor], value: Tensor, *_: Any) -> Tensor:
    mask = indices[0][(..., *[None] * (tensor.ndim - indices[0].ndim))]
    return tensor.copy_(torch.where(mask, value, tensor))


def _normal(mean: Tensor, std: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    shape = torch.broadcast_shapes(mean.shape, std.shape)
    return mean.new_empty(shape).normal_(generator=generator).mul_(std).add_(mean)


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    for index, name in _written_arguments(func):
        yield from _leaves(args[index] if index < len(args) else kwargs.get(name), Tensor)


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    return [
        (index, each.name)
        for index, each in enumerate(func._schema.arguments)
        # Batch norm's schema does not say that it moves its statistics.
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


def _layout(tensor: Tensor) -> Any:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _comparable(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return identity(value)
    return repr(value) if isinstance(value, float) else value  # NaN is unequal to itself


# Torch's pytree does the same as these two, several times more slowly.
def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return [_mapped(each, function) for each in value]
    if type(value) is dict:
        return {name: _mapped(each, function) for name, each in value.items()}
    return function(value)


def _leaves(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            if type(each) is not int:
                yield from _leaves(each, kind)


@cache
def _is_machinery(module: str) -> bool:
    is_ours = module.startswith(f"{__package__}.") or module.endswith(".natural.unfused")
    return is_ours or module.partition(".")[0] in _FRAMEWORKS


@cache
def _named(file: str, line: int) -> str:
    return f" ({Path(file).name}:{line})"
