"""Gathers what the user asked for, from the command line and from their own YAML files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .files import OPEN_SECTIONS, Flat, flatten, read_yaml, user_path
from .presets import GROUPS
from .values import Typed


def split_override(argument: str) -> tuple[str, str]:
    """The key and the text. Hydra's `+` and `++` make no difference here."""
    key, equals, text = argument.partition("=")
    if not equals or not key.strip("+ ") or key.startswith("~"):
        raise ValueError(f"settings are written key=value with no spaces, not {argument!r}")
    return key.strip().lstrip("+"), text


def requested(overrides: Sequence[str]) -> Flat:
    """Each `config=FILE` in turn, and above them the other overrides."""
    written: Flat = {}
    typed: Flat = {}
    for key, text in map(split_override, overrides):
        if key == "config":
            written |= _read_config(user_path(Typed(text).unquoted()), ())
        elif key in GROUPS.values() or key in GROUPS:
            typed[GROUPS.get(key, key)] = Typed(text).unquoted()
        elif text.startswith("{") and _is_section(key, value := Typed(text).parsed()):
            typed |= flatten(value, f"{key}.")
        else:
            typed[key] = Typed(text)
    name, other = written.get("agent.name"), typed.get("agent.name")
    if name and other and name != other and "agent.algorithm" in written:
        raise ValueError(f"agent={other} would be overruled by the config, which spells out {name}")
    return written | typed


def _is_section(key: str, value: Any) -> bool:
    return isinstance(value, Mapping) and ("." not in key or key in OPEN_SECTIONS)


def _read_config(path: Path, including: tuple[Path, ...]) -> Flat:
    """A file's settings, above those of the presets and files in its `defaults` list."""
    named = (path, Path(f"{path}.yaml"), Path(f"{path}.yml"))
    path = next((each for each in named if each.exists() and not each.is_dir()), path)
    if path.resolve() in including:
        raise ValueError(f"{path} includes itself through its defaults")
    own, settings = read_yaml(path), {}
    defaults = own.pop("defaults", None) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, Mapping):
            # Hydra writes a choice of preset as "override /agent: ppo".
            settings |= {str(k).removeprefix("override ").lstrip("/"): v for k, v in entry.items()}
        elif entry not in ("_self_", "config", "/config"):
            settings |= _read_config(path.parent / str(entry), (*including, path.resolve()))
    return {
        GROUPS.get(key, key): value
        for key, value in (*settings.items(), *own.items())
        if value is not None or key not in GROUPS
    }
