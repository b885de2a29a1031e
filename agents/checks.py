"""Refuses settings and inputs that are out of range, by name.

A range is written once, as an annotation. Others compose with pydantic's `Field`, whose
`description` replaces the words that a refusal would use:

    @checked
    def smooth(span: Annotated[int, Field(ge=2)], leak: Annotated[Share, Field(gt=0)]): ...
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_Target = TypeVar("_Target", bound=Callable[..., Any])
_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)
_NOUNS = {NoneType: "None", str: "text", Iterable: "a list", Sequence: "a list"}
_BOUNDS = {"gt": "above", "ge": "of at least", "lt": "below", "le": "at most"}


def checked(target: _Target) -> _Target:
    """Makes a function, or a class's own `__init__`, raise `ValueError` for a wrong argument.

    It checks the named arguments whose annotation holds a number, a `Literal` or an `Annotated`.
    The rest, such as modules, flags and paths, stay duck-typed. Every argument arrives as it was
    given. It goes above `@dataclass`, and again above each dataclass that inherits.
    """
    if isinstance(target, type):
        target.__init__ = checked(target.__init__)
        return target  # pyright: ignore[reportReturnType]

    @wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        positional, rules = _rules(target)
        for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
            if name in rules and not isinstance(value, Iterator):  # to look is to use it up
                hint, adapter = rules[name]
                try:
                    adapter.validate_python(_plain(value))
                except ValidationError:
                    given = " ".join(map(str.strip, repr(value).splitlines()))
                    raise ValueError(f"{name} must be {in_words(hint)}, not {given}") from None
        return target(*args, **kwargs)

    return call  # pyright: ignore[reportReturnType]


@cache
def _rules(function: Callable[..., Any]) -> tuple[list[str], dict[str, tuple[Any, TypeAdapter]]]:
    """The names of the positional arguments, and the validators. Built on the first call."""
    spec = inspect.getfullargspec(inspect.unwrap(function))
    return spec.args, {
        name: (hint, TypeAdapter(hint, config=_STRICT))
        for name, hint in get_type_hints(function, include_extras=True).items()
        if name in spec.args + spec.kwonlyargs and _has_rule(hint)
    }


def _has_rule(hint: Any) -> bool:
    own = hint in (int, float) or get_origin(hint) in (Annotated, Literal)
    return own or any(map(_has_rule, get_args(hint)))


def _plain(value: Any) -> Any:
    """A stand-in of Python's own types: strict pydantic takes no NumPy integer or other mapping."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value


def in_words(hint: Any) -> str:
    """An annotation in words. pydantic's own message names only the bound that was crossed."""
    field = FieldInfo.from_annotation(hint)
    if field.description:
        return field.description
    kind, parts = get_origin(field.annotation) or field.annotation, get_args(field.annotation)
    if kind is Literal:
        return "one of " + ", ".join(map(str, parts))
    if kind in (Union, UnionType):
        return ", or ".join(map(in_words, parts))
    if kind in (int, float):
        bounds = [
            f" {words} {getattr(rule, bound):g}"
            for bound, words in _BOUNDS.items()
            for rule in field.metadata
            if getattr(rule, bound, None) is not None
        ]
        if len(bounds) > 1 and bounds[1].startswith(" of"):  # `Share` narrowed by `gt`
            del bounds[1]
        return ("a whole number" if kind is int else "a number") + " and".join(bounds)
    name = _NOUNS.get(kind) or f"a {getattr(kind, '__name__', kind)}"
    items = [in_words(part) for part in parts if _has_rule(part)]
    return f"{name} with each item {items[-1]}" if items else name


def check_observations(found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Of one observation's shape. The kernels check no bounds."""
    if found != wanted:
        raise ValueError(
            f"the network takes observations of shape {wanted}, not {tuple(found)}: "
            "build it for this env"
        )
