"""Checks what a user typed or wrote against a key's annotation, with pydantic."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ...agents.checks import in_words
from .files import Written, as_read, parse_yaml, user_path

_PARSER = OverridesParser.create()
# Strict, or `seed: yes` would be 1.
_RULES = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
_LISTS = {list, Sequence, Iterable}
_WORDS = {"None": "null", "a bool": "true or false", "a PathLike": "a path"}
_WORDS |= {"a number": "a finite number"}


def parse_value(text: str) -> Override:
    return _PARSER.parse_override(f"key={text}")


@dataclass(frozen=True)
class Typed:
    """A value from the command line. Whether `007` is a number or a name depends on the key."""

    text: str

    def parsed(self) -> Any:
        """The value by Hydra's grammar. What that can't read, such as accents, stays text."""
        with suppress(HydraException):
            override = parse_value(self.text)
            value = self.text if override.is_sweep_override() else override.value()
            return value if re.search("['\"]None", self.text) else _with_nulls(value)
        with suppress(ValueError):
            return parse_yaml(self.text) if self.text.startswith(("[", "{")) else self.text
        return self.text

    def unquoted(self) -> str:
        is_quoted = len(self.text) > 1 and self.text[0] == self.text[-1] and self.text[0] in "'\""
        return str(self.parsed()) if is_quoted else self.text


def convert(key: str, value: Any, kind: Any) -> Any:
    """`value` as plain data of the type `kind`. Paths become absolute."""
    options = _options(kind)
    types = {get_origin(option) or option for option in options}
    for reading in _readings(value, types):
        with suppress(ValidationError):
            found = _plain(_adapter(kind).validate_python(reading))
            # Where any iterable will do, pydantic takes a mapping for its keys.
            if not isinstance(found, list) or found == _plain(reading):
                return _absolute(found) if os.PathLike in types else found
    shown = value.text if isinstance(value, Typed | Written) else value
    choices = [str(c) for each in options if get_origin(each) is Literal for c in get_args(each)]
    close = get_close_matches(str(shown), choices, 1)
    hint = f". Did you mean {close[0]}?" if close else ""
    if isinstance(shown, str):
        hint = _advice(shown, value, types) or hint
    wanted = re.sub("|".join(_WORDS), lambda words: _WORDS[words[0]], in_words(kind))
    raise ValueError(f"{key} must be {wanted}, not {shown!r}{hint}")


def _advice(text: str, value: Any, types: set[Any]) -> str | None:
    """For text where a number or a list belongs. `128,256` is never guessed to be one number."""
    if text.startswith(("log(", "interval(")):
        return ". Only `sparsefly search` takes such a range, on its command line"
    takes_list = bool(_LISTS & types)
    sweep = ", or add -m to sweep" if isinstance(value, Typed) and "," in text else ""
    if {int, float} & types and not takes_list:
        if re.fullmatch(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+", text) and int in types:
            return f". A number has no separators: write {re.sub(r'[^0-9]', '', text)}{sweep}"
        if re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", text) and float in types:
            return f". Decimals follow a point, not a comma: write {text.replace(',', '.')}{sweep}"
        if isinstance(value, str) and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE]-?\d+)?", text):
            return ". Leave out the quotes"
    if "," not in text or text.startswith("["):
        return None
    return f". Put a list in brackets{sweep}" if takes_list else f". Give one value{sweep}"


def choice_of(names: Collection[str]) -> Any:
    return Literal[tuple(names)]  # pyright: ignore[reportInvalidTypeForm]


def _readings(value: Any, types: set[Any]) -> list[Any]:
    """What `value` may mean: 1e6 may be a count, 8 the list [8], and null the choice "none"."""
    if isinstance(value, Typed | Written):
        parsed = value.parsed() if isinstance(value, Typed) else as_read(value)
        text = value.unquoted() if isinstance(value, Typed) else value.text
        if NoneType in types and (parsed is None or value.text == "none"):
            return [None]
        is_text = str in types and not {int, float} & types
        value = text if is_text and not (isinstance(parsed, list) and _LISTS & types) else parsed
    if value in ("none", "None") and NoneType in types and str not in types:
        return [None]
    if value is None and Literal in types:
        return [None, "none"]
    items = _whole(value if isinstance(value, list) else [value])
    return [value, _whole(value), items, tuple(items)]


def _with_nulls(parsed: Any) -> Any:
    """Hydra reads None as text, and a file's is null."""
    if isinstance(parsed, dict):
        return {key: _with_nulls(item) for key, item in parsed.items()}
    if isinstance(parsed, list):
        return list(map(_with_nulls, parsed))
    return None if parsed == "None" else parsed


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, list | tuple | Iterator) else value


def _absolute(paths: Any) -> Any:
    """So that a run resumes from any working directory."""
    if isinstance(paths, list):
        return list(map(_absolute, paths))
    return paths if paths is None else os.path.abspath(user_path(paths))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=_RULES)


def _options(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _options(get_args(kind)[0])
    is_union = get_origin(kind) in (Union, UnionType)
    return [each for part in get_args(kind) for each in _options(part)] if is_union else [kind]
