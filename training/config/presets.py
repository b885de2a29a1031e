"""The packaged presets and tuned settings. Listing them needs neither torch nor Hydra."""

from functools import cache
from importlib.resources import files
from typing import Any

from .files import Flat, flatten, parse_yaml

_CONFIGS = "sparsefly.configs"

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
    entries = parse_yaml(files(_CONFIGS).joinpath("config.yaml").read_text("utf-8"))["defaults"]
    return {group: name for entry in entries for group, name in entry.items()}


def compose_presets(choices: dict[str, str]) -> Flat:
    """What the presets set, given a choice from `presets` for each group."""
    return dict(_composed(tuple(f"{group}={name}" for group, name in choices.items())))


def tuned_settings(chosen: Flat) -> Flat:
    """The hyperparameters found best for this kind of agent on this task."""
    task, tuned = chosen["env.name"], _folder("tuned")
    names = [task, chosen.get("env.id")] if task == "gym" else [task]
    settings: Flat = {}
    for name in names:
        sections: dict[str, Any] = parse_yaml(tuned.get(str(name), ""))
        for section in _matching_sections(chosen):
            settings |= flatten(sections.get(section) or {})
    return settings


def _matching_sections(chosen: Flat) -> list[str]:
    algorithm = chosen["agent.algorithm"]
    lstm, sparse = chosen.get("actor.memory") == "lstm", chosen["sparsity"] > 0
    applies = {
        "all": True,
        algorithm: True,
        "lstm": lstm,
        f"lstm_{algorithm}": lstm,
        f"sparse_{algorithm}": sparse,
        f"sparse_lstm_{algorithm}": sparse and lstm,
        "connectome": chosen["actor.kind"] == "connectome",
        "delayed": chosen["agent.delay"] > 0,
    }
    return [section for section, matches in applies.items() if matches]


@cache
def _composed(overrides: tuple[str, ...]) -> Flat:
    from hydra import compose, initialize_config_module
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    # The caller may be a Hydra application itself.
    holder = GlobalHydra.instance()
    callers, holder.hydra = holder.hydra, None
    try:
        with initialize_config_module(_CONFIGS, version_base="1.3"):
            content: Any = OmegaConf.to_container(compose("config", list(overrides)))
    finally:
        GlobalHydra.instance().hydra = callers
    return flatten(content)


def _folder(name: str) -> dict[str, str]:
    """The text of each file by its name, so that no path is ever built from a user's words."""
    folder = files(_CONFIGS).joinpath(name)
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name) if folder.is_dir() else []
    return {
        entry.name.removesuffix(".yaml"): entry.read_text("utf-8")
        for entry in entries
        if entry.name.endswith(".yaml")
    }
