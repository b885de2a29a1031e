"""Presets, tuned settings and the files that build on them. Listing them needs no Hydra."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ... import configs
from .files import Flat, as_read, flatten, parse_yaml, read_yaml
from .unused import critic_sparsity

_CONFIGS = Path(configs.__file__).parent

GROUPS = {"agent": "agent.name", "env": "env.name", "collector": "collector.kind"}
"""For each group of presets, the key that records the choice."""


@cache
def presets(group: str) -> dict[str, str]:
    """Each preset's name, and the comment that describes it."""
    comments = {
        name: (line for line in text.splitlines() if line.startswith("#") and "@" not in line)
        for name, text in _folder(group).items()
    }
    return {name: next(lines, "").lstrip("# ") for name, lines in comments.items()}


@cache
def default_presets() -> dict[str, str]:
    entries = yaml.safe_load((_CONFIGS / "config.yaml").read_bytes())["defaults"]
    return {group: name for entry in entries for group, name in entry.items()}


def is_complete(config: Mapping[str, Any]) -> bool:
    """Whether a run's config is one that the command line can build a trainer from."""
    choices = (key.split(".") for key in GROUPS.values())
    return all(isinstance(config.get(g), Mapping) and name in config[g] for g, name in choices)


def preset_settings(group: str, name: str) -> Flat:
    """A task that a user has registered has no file, and needs none."""
    own = read_with_defaults(_CONFIGS / group / f"{name}.yaml") if name in presets(group) else {}
    return own | {GROUPS[group]: name}


def read_with_defaults(path: Path, including: tuple[Path, ...] = ()) -> Flat:
    """A file's settings, above those of the presets and files in its `defaults` list.

    Hydra can't do this: it reads only UTF-8 files named *.yaml, and only below its search path.
    """
    named = (path, Path(f"{path}.yaml"), Path(f"{path}.yml"))
    path = next((each for each in named if each.exists() and not each.is_dir()), path)
    if path.resolve() in including:
        raise ValueError(f"{path} includes itself through its defaults")
    own, settings = read_yaml(path), {}
    defaults = as_read(own.pop("defaults", None)) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, Mapping):
            # Hydra writes a choice of preset as "override /agent: ppo".
            settings |= {str(k).removeprefix("override ").lstrip("/"): v for k, v in entry.items()}
        elif entry not in ("_self_", "config", "/config"):
            settings |= read_with_defaults(path.parent / str(entry), (*including, path.resolve()))
    return {
        GROUPS.get(key, key): str(value) if key in GROUPS else value
        for key, value in (*settings.items(), *own.items())
        if as_read(value) is not None or key not in GROUPS
    }


def tuned_settings(chosen: Flat) -> Flat:
    """The hyperparameters found best for this kind of agent on this task."""
    task, tuned = chosen["env.name"], _folder("tuned")
    names = [task]
    if task in ("gym", "custom"):
        is_popgym = str(chosen.get("env.id")).rpartition(":")[2].startswith("popgym-")
        names = ["gym", "popgym" if is_popgym else chosen.get("env.id")]
    if task in ("plume", "plume_memory") and chosen["env.protocol"] != "none":
        names = [chosen["env.protocol"]]  # which makes the two one task
    settings: Flat = {}
    for name in names:
        sections = parse_yaml(tuned.get(str(name), ""))
        for section in _matching_sections(chosen):
            settings |= flatten(sections.get(section) or {})
    for part in "actor", "critic":
        if ":" in str(chosen.get(f"{part}.memory")):  # a user's cell may have no way to follow it
            settings.pop(f"{part}.memory_span", None)
    return settings


def _matching_sections(chosen: Flat) -> list[str]:
    algorithm = chosen["agent.algorithm"]
    # What was tuned for the LSTM is the best guess for any other memory too.
    lstm = bool(chosen.get("actor.memory"))
    sparse = bool(chosen["sparsity"] or chosen["critic.sparsity"])
    prunes_critic = critic_sparsity(chosen) > 0 and chosen["pruning.method"] == "gradual"
    applies = {
        "all": True,
        algorithm: True,
        "lstm": lstm,
        f"lstm_{algorithm}": lstm,
        f"sparse_{algorithm}": sparse,
        f"sparse_lstm_{algorithm}": sparse and lstm,
        f"pruned_critic_{algorithm}": prunes_critic,
        "connectome": chosen["actor.kind"] == "connectome",
        "delayed": chosen["agent.delay"] > 0,
    }
    return [section for section, matches in applies.items() if matches]


def _folder(name: str) -> dict[str, str]:
    """The text of each file by its name, so that no path is ever built from a user's words."""
    return {path.stem: path.read_text("utf-8") for path in sorted(_CONFIGS.glob(f"{name}/*.yaml"))}
