"""Reads YAML as people write it, and moves between nested and dotted settings."""

import codecs
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

Flat = dict[str, Any]
"""Settings by dotted key."""

OPEN_SECTIONS = ("env.kwargs", "tracking.tags")
"""Sections in which the user chooses the keys."""

INCIDENTAL = ("device", "threads", "tracking.*", "checkpoint_seconds", "keep_checkpoints")
INCIDENTAL += ("eval_episodes", "actor.execution", "collector.address", "backend")
"""Two runs that differ only in these are the same experiment."""

_LARGEST_FILE = 2**20
_FLOAT = "tag:yaml.org,2002:float"
_YAML_1_1_ONLY = ("tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, reads 1e6 as a number, and leaves dates and 007 as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"{key.value!r} is a duplicate of the key on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+", value):
            return _FLOAT
        is_misread = tag in _YAML_1_1_ONLY or re.fullmatch(r"0\d+|[\d.:]*:[\d.:]*", value)
        return self.DEFAULT_SCALAR_TAG if is_misread else tag


def parse_yaml(text: str) -> Any:
    """The content of `text`, which is an empty mapping if there is none."""
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        is_tab = "'\\t'" in str(error.problem)
        problem = "YAML allows no tab here: use spaces" if is_tab else error.problem
        raise ValueError(f"line {mark.line + 1}: {problem}" if mark else problem) from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters, so it is not YAML") from None
    return {} if content is None else content


def read_yaml(path: Path) -> Flat:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is over 1 MiB, which is too large for a config")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        content = parse_yaml(data.decode("utf-16" if is_wide else "utf-8-sig"))
        if not isinstance(content, Mapping):
            raise ValueError("it must hold lines of the form 'key: value'")
        return flatten(content)
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError:
        cause = "it is not UTF-8 or UTF-16 text"
    except RecursionError:
        cause = "it contains itself, or is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"can't read {path}: {cause}")


def user_path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{text} starts with an unknown user's home: write ./{text}") from None


def is_incidental(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in INCIDENTAL)


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        # Below an open section, a mapping is one value: its keys may be numbers or hold dots.
        is_section = isinstance(value, Mapping) and prefix[:-1] not in OPEN_SECTIONS
        entries = flatten(value, f"{key}.") if is_section else {key: value}
        if twice := entries.keys() & flat.keys():
            raise ValueError(f"{min(twice)} is set twice")
        flat |= entries
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".", 2)
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return nested
