"""The operators that a call runs, recorded so that they can run again without its Python.

A tape knows memory as a CUDA graph does. A tensor is a `View` of a numbered buffer, so views cost
no step, and a backward pass is no different from a forward one. A graph is captured from the tape,
and so no code of a user's, no autograd and no optimiser ever runs inside a capture.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..check import Declined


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
                    found = step.operator(*mapped(step.args, real), **mapped(step.kwargs, real))
            except Exception as error:
                what = f"{step.operator}{place} can't be captured"
                raise Declined(f"{what} ({str(error).strip()[:200]})") from None
            for view, tensor in zip(step.results, leaves(found, Tensor), strict=True):
                if view is not None:
                    if _layout(tensor) != view[1:]:
                        raise Declined(f"{step.operator}{place} lays its result out differently")
                    buffers[view.buffer] = tensor
            for buffer in done:  # or a graph would hold every temporary at once
                if buffer not in wanted:
                    del buffers[buffer]
        return {buffer: buffers[buffer] for buffer in wanted}

    def constants(self) -> list[Constant]:
        return [each for step in self.steps for each in leaves(step[1:3], Constant)]

    def require_same(self, earlier: "Tape") -> None:
        """Whatever differs between two calls would stay as it was in one of them."""
        rebound = {
            buffer
            for buffer, tensor in self.fixed.items()
            if tensor.data_ptr() != earlier.fixed.get(buffer, tensor).data_ptr()
        }
        for step, other, place in zip(self.steps, earlier.steps, self.places, strict=False):
            views = list(leaves(step[1:4], View))
            if step.operator != other.operator or views != list(leaves(other[1:4], View)):
                raise Declined(f"its operators differ between calls, from {step.operator}{place}")
            if rebound.intersection(view.buffer for view in views):
                raise Declined(f"{step.operator}{place} reads a tensor that is replaced unseen")
            if mapped(step[1:3], _comparable) != mapped(other[1:3], _comparable):
                raise Declined(f"{step.operator}{place} takes other numbers from Python each call")
        if len(self.steps) != len(earlier.steps) or rebound:
            raise Declined("its operators differ between calls")

    def _last_uses(self) -> list[list[int]]:
        last = {v.buffer: n for n, step in enumerate(self.steps) for v in leaves(step[1:4], View)}
        found: list[list[int]] = [[] for _ in self.steps]
        for buffer, index in last.items():
            found[index].append(buffer)
        return found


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


def _layout(tensor: Tensor) -> Any:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _comparable(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return identity(value)
    return repr(value) if isinstance(value, float) else value  # NaN is unequal to itself


# Torch's pytree does the same as these two, several times more slowly.
def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return [mapped(each, function) for each in value]
    if type(value) is dict:
        return {name: mapped(each, function) for name, each in value.items()}
    return function(value)


def leaves(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            if type(each) is not int:
                yield from leaves(each, kind)
