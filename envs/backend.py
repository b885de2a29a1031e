"""The one seam for fast code. The plain step defines an env, and a kernel must prove itself."""

import glob
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, cached_property, update_wrapper
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

from .proof import source_crc, uses, watcher


class Backend(Protocol):
    @property
    def is_eager(self) -> bool: ...

    def report(self, stage: str, reason: str | None) -> None:
        """Hear, at every step, why the plain code ran, or None if the kernel did."""


# With None, kernels may serve and nobody listens.
active: ContextVar[Backend | None] = ContextVar("backend", default=None)

# Sums may be reordered, so that loops vectorise, but NaN and infinity keep their meaning.
_OPTIONS: Any = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz", "arcp"}}
_new_parts: list[Callable[..., Any]] = []
_trials: dict[Any, tuple[str | None, Any]] = {}
_warn_once = cache(logging.getLogger("sparsefly").warning)


class FastPath:
    """Runs `_kernel` in place of `_plain`, which calls `_subject.step`, while it is proved."""

    _subject: Any
    _settings: Any  # subjects of one class with equal settings share a trial
    _plain: Any
    _kernel: Any
    _trial: Callable[..., str | None]  # how the two differ on scratch copies
    _reason: str | None = "it has not been tried"
    _unchanged: Callable[[], bool] | None = None

    def _objection(self) -> str | None:
        """Why the kernel may not serve, whatever a trial shows."""

    def _serve(self, *args: Any) -> Any:
        backend, result = active.get(), None
        if backend is not None and backend.is_eager:
            self._reason, self._unchanged = "the backend is eager", None
        elif not (self._unchanged and self._unchanged()):
            self._prove()
        if self._reason is None:
            try:
                result = self._kernel(*args)
            except Exception as error:
                result = self._plain(*args)  # if this raises too, the kernel was not at fault
                self._conclude(f"its kernel raised {type(error).__name__}")
        if backend is not None:
            backend.report("task", self._reason)
        return self._plain(*args) if result is None else result

    def _prove(self) -> None:
        kind = type(self._subject)
        used = uses(kind, "step") + [use for use in uses(kind, "step_compiled") if callable(use[2])]
        self._reason = self._objection()
        if self._reason is None:
            try:
                key = kind, self._settings, *(id(value) for *_, value in used)
                if key not in _trials:  # holding `used` keeps its ids from being given out again
                    _trials[key] = self._trial(), used
                self._conclude(_trials[key][0])
            except Exception as error:
                self._conclude(f"the trial of its kernel raised {type(error).__name__}")
        self._unchanged = watcher(self._subject, used)

    def _conclude(self, reason: str | None) -> None:
        self._reason = reason
        if reason and active.get() is None:
            _warn_once("%s takes plain steps, because %s", type(self._subject).__name__, reason)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unchanged": None}  # a copy proves itself anew


class compiled:
    """A kernel, which Numba compiles on its first call and caches on disk."""

    _numba_type_ = property(attrgetter("_dispatcher._numba_type_"))  # lets other kernels call it

    def __init__(self, function: Any) -> None:
        self.py_func = update_wrapper(self, function).__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher(*args, **kwargs)

    @cached_property
    def _dispatcher(self) -> Any:
        from numba import extending, njit

        while _new_parts:
            extending.register_jitable(**_OPTIONS)(_new_parts.pop())
        # Numba's cache notices edits only to the kernel's own file, but bakes in imported
        # constants. So the cached name covers kernel.py's folder, or a*.py for a_kernel.py.
        path = Path(inspect.getfile(function := self.py_func))
        family = glob.escape(path.stem.removesuffix("kernel").split("_")[0]) + "*.py"
        function.__qualname__ += f"_{source_crc(*sorted(path.parent.glob(family))):x}"
        return njit(cache=True, nogil=True, **_OPTIONS)(function)


def kernel_part(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call. It compiles much sooner than a kernel does."""
    _new_parts.append(function)
    return function
