"""Tells whether plain code is as it was, and whether a kernel's results equal its own."""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from inspect import getattr_static, isfunction, ismodule, unwrap
from operator import attrgetter, itemgetter
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

Use = tuple[Any, str, Any]  # a class or a module's globals, a name in it, and its value

_ABSENT = object()
_STRING_OR_COMMENT = re.compile(rb"""(("{3}|'{3}|"|')(?:\\.|.)*?\2)|#[^\r\n]*""", re.DOTALL)


def look_up(holder: Any, name: str) -> Any:
    return (dict.get if isinstance(holder, dict) else getattr_static)(holder, name, _ABSENT)


def uses(kind: type, *methods: str) -> list[Use]:
    """All that these methods name, directly or not, in their class and their package's modules."""
    found: dict[tuple[int, str], Use] = {}
    waiting: list[tuple[Any, str]] = [(base, name) for base in kind.__mro__ for name in methods]
    members = set(dir(kind))
    for holder, name in waiting:
        if (id(holder), name) in found or (value := look_up(holder, name)) is _ABSENT:
            continue
        found[id(holder), name] = holder, name, value
        if isinstance(value, property | cached_property):
            value = getattr(value, "fget", None) or getattr(value, "func", None)
        value = getattr(value, "__func__", value)
        if callable(value) and isfunction(value := unwrap(value)):
            names, scope = sorted(set(_names(value.__code__))), value.__globals__
            modules = map(vars, filter(ismodule, map(scope.get, names)))
            holders = scope, *(each for each in modules if _package(each) == _package(scope))
            waiting += [(each, name) for each in holders for name in names if name in each]
            waiting += [(base, name) for base in kind.__mro__ for name in names if name in members]
    return list(found.values())


def watcher(instance: object, used: list[Use]) -> Callable[[], bool]:
    """A quick test that none of those has been replaced, and that `instance` has gained nothing."""
    getters, kind = [], type(instance)
    # The class's own lookup sees a change to what it inherits.
    used = [u for u in used if u[0] not in kind.__mro__[1:] or look_up(kind, u[1]) is not u[2]]
    for holder in {id(holder): holder for holder, _, _ in used}.values():
        getter = itemgetter if isinstance(holder, dict) else attrgetter
        getters.append((getter(*(name for each, name, _ in used if each is holder)), holder))
    getters.append((len, vars(instance)))
    before = [get(holder) for get, holder in getters]

    def unchanged() -> bool:
        try:
            return [get(holder) for get, holder in getters] == before
        except Exception:  # a name was deleted, or an array replaced
            return False

    return unchanged


def source_crc(*paths: Path) -> int:
    """A checksum that ignores comments, blank lines and line endings, on any version of Python."""
    text = b"\n".join(path.read_bytes().removeprefix(b"\xef\xbb\xbf") for path in paths)
    lines = _STRING_OR_COMMENT.sub(rb"\1", text).splitlines()
    return zlib.crc32(b"\n".join(filter(None, map(bytes.rstrip, lines))))


def difference(names: Any, plain: Any, fast: Any, groups: Any = ()) -> str | None:
    """The first of the named results that differs. In each of `groups` of rows, 1% and one more
    may differ, as rounding puts the odd row across a threshold, such as a puff's edge."""
    for name, a, b in zip(names, map(np.asarray, plain), map(np.asarray, fast), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"its kernel differs from step in the shape or type of {name}"
        a, b = (each.reshape(len(a), -1).astype(float) for each in (a, b))
        wrong = ~np.isclose(b, a, rtol=1e-4, atol=1e-4, equal_nan=True)
        counts = [wrong[rows].any(1).sum() - 1 - len(a[rows]) // 100 for rows in groups]
        if max(counts, default=wrong.sum()) > 0:
            return f"its kernel differs from step in {name}, by {abs(a - b)[wrong].max():.2g}"
    return None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c))


def _package(scope: dict[str, Any]) -> str:
    return (scope.get("__package__") or "").partition(".")[0]
