"""Reads YAML as people write it, and moves between nested and dotted settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ..runs.folder import check_aliases

Flat = dict[str, Any]
"""Settings by dotted key."""

OPEN_SECTIONS = ("env.kwargs", "tracking.tags")
"""Sections in which the user chooses the keys."""

INCIDENTAL = ("device", "threads", "tracking.*", "checkpoint_seconds", "keep_checkpoints")
INCIDENTAL += ("eval_episodes", "actor.execution", "collector.address", "backend")
INCIDENTAL += ("collector.timeout", "diagnostics_every", "eval_every")
"""Two runs that differ only in these are the same experiment."""

_LARGEST_FILE = 2**20
_YAML = "tag:yaml.org,2002:"
# The parser's words, and the slip that usually lies behind them.
_CAUSES = {
    "'\\t'": "YAML allows no tab here: use spaces",
    "mapping values are not": "a colon is out of place. Indent a section's keys equally, put a "
    "space after each key's colon, and quote text that holds a colon",
    "could not find expected ':'": "write each setting as 'key: value'",
    "expected <block end>": "it is indented unlike the keys beside it, or text follows a quote",
    "escape": "a backslash in double quotes starts an escape: use single quotes",
}


@dataclass(frozen=True)
class Written:
    """A value that a file has without quotes. Whether `1.10` is a number depends on the key."""

    value: Any
    text: str

    def __str__(self) -> str:
        return self.text


def as_read(value: Any) -> Any:
    """With each `Written` replaced by what YAML makes of it."""
    if isinstance(value, dict):
        return {as_read(key): as_read(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_read, value))
    return value.value if isinstance(value, Written) else value


def parse_yaml(source: str | bytes) -> Any:
    """The content, which is an empty mapping if there is none."""
    return as_read(_parse(source))


def _parse(source: str | bytes) -> Any:
    try:
        # A last line of --- starts a document that is empty.
        documents = [node for node in yaml.compose_all(source, _loader()) if node.value != ""]
        if len(documents) > 1:
            line = documents[1].start_mark.line + 1
            raise ValueError(f"line {line}: more settings follow a ---: a file holds one config")
        if not documents:
            return {}
        check_aliases(documents[0])
        content = _loader()("").construct_document(documents[0])
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, str(error.problem)
        if error.context_mark and re.search("stream end|end of stream|expected ':'", problem):
            mark = error.context_mark  # where the unfinished part began
            problem = f"{error.context}, {problem}"
        problem = next((cause for words, cause in _CAUSES.items() if words in problem), problem)
        if mark and "\xa0" in (mark.buffer or ""):
            problem += ". The file has no-break spaces, which YAML takes for letters"
        raise ValueError(f"line {mark.line + 1}: {problem}" if mark else problem) from None
    except yaml.YAMLError:
        raise ValueError("it is not UTF-8 or UTF-16 text, so it is not YAML") from None
    return {} if as_read(content) is None else content


@cache
def _loader() -> Any:
    """OmegaConf's, which reads 1e6 as a number, and dates as text."""
    from omegaconf._utils import get_yaml_loader  # --help does without it

    loader = get_yaml_loader()
    # YAML 1.1 would read 010 as 8, 12:30 as 750, and .5e3 and None as text.
    as_text = (loader.DEFAULT_SCALAR_TAG, re.compile(r"(0\d+|[\d.]*:[\d.:]*|=)$"))
    for first in "0123456789=":
        loader.yaml_implicit_resolvers[first].insert(0, as_text)
    loader.add_implicit_resolver(f"{_YAML}float", re.compile(r"[-+]?\.\d+[eE]\d+$"), None)
    loader.add_implicit_resolver(f"{_YAML}null", re.compile("None$"), "N")
    loader.add_implicit_resolver("!none", re.compile("none$"), "n")
    loader.add_constructor("!none", lambda *_: Written("none", "none"))
    for kind in ("null", "bool", "int", "float"):
        loader.add_constructor(f"{_YAML}{kind}", _written)
    loader.add_constructor(loader.DEFAULT_MAPPING_TAG, _mapping_without_repeats)
    return loader


def _written(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Written:
    try:
        return Written(yaml.SafeLoader.yaml_constructors[node.tag](loader, node), node.value)
    except (KeyError, IndexError, ValueError):  # such as 0b_, which only looks like a number
        return Written(node.value, node.value)


def _mapping_without_repeats(loader: yaml.SafeLoader, node: yaml.MappingNode) -> Any:
    """OmegaConf refuses a repeated key only if it is text."""
    first: dict[str, yaml.Node] = {}
    for key, value in node.value:
        line = f"line {key.start_mark.line + 1}"
        if node.flow_style and str(key.value).isdecimal() and value.value == "":
            raise ValueError(f"{line}: a number has no commas, and here one precedes {key.value}")
        if first.setdefault(str(key.value), key) is not key:
            raise ValueError(f"{line}: found duplicate key {key.value}")
    return loader.construct_yaml_map(node)


def read_yaml(path: Path) -> Flat:
    """A single value that has no quotes comes as `Written`."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is over 1 MiB, which is too large for a config")
        if not isinstance(content := _parse(data), Mapping):
            raise ValueError("it must hold lines of the form 'key: value'")
        return {k: v if isinstance(v, Written) else as_read(v) for k, v in flatten(content).items()}
    except RecursionError:
        raise ValueError(f"can't read {path}: it contains itself, or nests too deeply") from None
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"can't read {path}: {getattr(error, 'strerror', error)}") from None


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
