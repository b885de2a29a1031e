"""Where a backend may take over from the plain code. Nothing here knows of any backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

Number = float | torch.Tensor
"""A stage's float argument. A backend may pass it as a tensor, so that one graph serves all."""


class Backend(Protocol):
    def serve(self, name: str, plain: Callable[..., Any], *args: Any) -> Any:
        """The result of `plain(*args)`, by whatever means."""


class PlainCode:
    """The backend for a tracer or a hook, which must see every operation."""

    def serve(self, name: str, plain: Callable[..., Any], *args: Any) -> Any:
        return plain(*args)


_active: ContextVar[Backend | None] = ContextVar("backend", default=None)
default: Backend | None = None
"""Serves outside a `Trainer`, which brings its own."""


@contextmanager
def using(backend: Backend | None = None) -> Iterator[None]:
    """With no argument, the backend that is already in use, or else the default one."""
    token = _active.set(backend or _active.get() or default)
    try:
        yield
    finally:
        _active.reset(token)


def stage(
    name: str, *, always: bool = True
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Marks a function as the definition of a stage, which a backend may compute by other means.

    Without `always`, that happens only inside `using`, so that a module which is simply called
    stays ordinary torch. The arguments are positional.
    """

    def mark(plain: Any) -> Any:
        @wraps(plain)
        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling():
                return plain(*args)
            backend = _active.get() or (default if always else None)
            return plain(*args) if backend is None else backend.serve(name, plain, *args)

        return call

    return mark
