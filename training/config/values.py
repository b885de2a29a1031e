"""Turns what a user typed or wrote into a value of the annotated type, or refuses it."""

import math
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from .files import parse_yaml, user_path

_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_NONE = ("none", "None")
_PARSER = OverridesParser.create()


def parse_value(text: str) -> Override:
    return _PARSER.parse_override(f"key={text}")


@dataclass(frozen=True)
class Typed:
    """A value from the command line. Whether `007` is a number or a name depends on the key."""

    text: str

    def parsed(self) -> Any:
        """The value by Hydra's grammar. What that can't read, such as accents, stays text."""
        try:
            override = parse_value(self.text)
            return self.text if override.is_sweep_override() else override.value()
        except HydraException:
            pass
        try:
            return parse_yaml(self.text) if self.text.startswith(("[", "{")) else self.text
        except ValueError:
            return self.text

    def unquoted(self) -> str:
        is_quoted = len(self.text) > 1 and self.text[0] == self.text[-1] and self.text[0] in "'\""
        return str(self.parsed()) if is_quoted else self.text


class _Mismatch(Exception):
    pass


def convert(key: str, value: Any, kind: Any) -> Any:
    """`value` as plain data of the type `kind`. Paths become absolute."""
    shown = value.text if isinstance(value, Typed) else value
    options = _options(kind)
    if isinstance(value, Typed):
        parsed = value.parsed()
        is_text = str in options and not {int, float} & set(options)
        keeps = parsed is None or (isinstance(parsed, list) and any(map(_is_list, options)))
        value = value.unquoted() if is_text and not keeps else parsed
    try:
        return _converted(value, kind)
    except _Mismatch:
        choices = [c for option in options if _is_literal(option) for c in get_args(option)]
        hint = did_you_mean(str(shown), map(str, choices))
        if isinstance(shown, str) and "," in shown and not shown.startswith("["):
            hint = ". Put a list in brackets, or add -m to sweep"
        raise ValueError(f"{key} must be {describe(kind)}, not {shown!r}{hint}") from None


def describe(kind: Any) -> str:
    words = []
    for option in _options(kind):
        if _is_literal(option):
            words += map(str, get_args(option))
        elif _is_list(option):
            words.append(f"a list (each {describe(get_args(option)[0])})")
        elif option is NoneType:
            words.append("null")
        elif option is Any:
            words.append("plain data")
        elif option in _NAMES:
            words.append(_NAMES[option])
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), 1)
    return f". Did you mean {close[0]}?" if close else ""


def _converted(value: Any, kind: Any) -> Any:
    options = _options(kind)
    if NoneType in options and (value is None or (str not in options and value in _NONE)):
        return None
    for option in options:
        try:
            result = _as(value, option)
        except _Mismatch:
            continue
        # Absolute, so that a run resumes from any working directory.
        is_path = isinstance(result, str) and any(get_origin(o) is os.PathLike for o in options)
        return os.path.abspath(user_path(result)) if is_path else result
    raise _Mismatch


def _as(value: Any, kind: Any) -> Any:
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    if _is_literal(kind):
        value = "none" if value is None else value
        if value in get_args(kind):
            return value
    elif _is_list(kind):
        items = value if isinstance(value, list | tuple) else [value]
        return [_converted(item, get_args(kind)[0]) for item in items]
    elif kind is Any:
        return _plain(value)
    elif type(value) is kind and kind in (bool, int, str):
        return value
    elif kind is float and is_number:
        return float(value)
    elif kind is int and is_number and value == int(value):
        return int(value)
    raise _Mismatch


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, bool | int | float | str | None):
        raise _Mismatch
    if isinstance(value, float) and math.isnan(value):
        raise _Mismatch
    return value


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _is_literal(kind: Any) -> bool:
    return get_origin(kind) is Literal


def _is_list(kind: Any) -> bool:
    origin = get_origin(kind)
    return isinstance(origin, type) and issubclass(origin, Iterable)
