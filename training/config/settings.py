"""The keys of a config, with their types and defaults, as read from the Python signatures."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, get_type_hints

from ...agents import PPO, SET, TRPO, GradualPruning, OnlineActorCritic, RigL, UnitPruning
from ...agents.connectome import make_connectome_actor
from ...agents.connectome.reader import File
from ...agents.masks.layers import MaskedLinear
from ...agents.masks.sparse_choice import Execution
from ...agents.networks.build import make_actor, make_critic
from ...agents.schedules import Schedule
from ...envs.registry import TASKS, make_env
from ..runs.run import Run
from ..trainer import Trainer

ALGORITHMS: dict[str, Any] = {"ppo": PPO, "trpo": TRPO, "online_ac": OnlineActorCritic}
PRUNING: dict[str, Any] = {"none": Schedule, "gradual": GradualPruning, "set": SET, "rigl": RigL}

VARIANTS: dict[str, tuple[str, ...]] = {
    "agent.algorithm": tuple(ALGORITHMS),
    "env.name": (*TASKS, "gym"),
    "actor.kind": ("standard", "connectome"),
    "pruning.method": tuple(PRUNING),
}
"""The keys that decide which other keys there are. The first choice is the default."""

TRAINER_KEYS = ("frames_per_batch", "backend")
"""The trainer's arguments that are keys at the top level, and not under `collector`."""


class Setting(NamedTuple):
    kind: Any
    default: Any


Settings = dict[str, Setting]


@dataclass(frozen=True, kw_only=True)
class _Experiment:
    """The settings that only the command line has."""

    total_frames: int = 1_000_000
    seed: int = 0
    device: str = "auto"
    threads: int | None = None
    run_dir: str | None = None
    resume: str | None = None


def settings_for(variants: dict[str, str]) -> Settings:
    """Every valid key, given a choice for each of `VARIANTS`."""
    pruning, trainer = keywords(PRUNING[variants["pruning.method"]]), keywords(Trainer)
    run = keywords(Run, but=("config", "tags", "resume"))
    settings = {
        **keywords(_Experiment),
        **{key: trainer.pop(key) for key in TRAINER_KEYS if key in trainer},
        "sparsity": pruning.pop("sparsity", keywords(make_actor)["sparsity"]),
        "agent.name": Setting(str, None),
        **{key: Setting(choice_of(names), names[0]) for key, names in VARIANTS.items()},
        **_under("agent", keywords(ALGORITHMS[variants["agent.algorithm"]], but=("penalties",))),
        **_actor_settings(variants["actor.kind"]),
        **_under("critic", keywords(make_critic, but=("sparsity",))),
        **_under("pruning", pruning),
        **_under("shrink", keywords(UnitPruning)),
        "shrink.hidden": Setting(keywords(UnitPruning)["hidden"].kind | None, None),
        **_env_settings(variants["env.name"]),
        "collector.kind": trainer.pop("collector"),
        "collector.address": trainer.pop("ray_address"),
        **_under("collector", {k: v for k, v in trainer.items() if k != "schedules"}),
        "tracking.enabled": Setting(bool, run.pop("tracking").default),
        "tracking.uri": Setting(str | None, None),
        "tracking.experiment": run.pop("experiment"),
    }
    return settings | run


def choice_of(names: Collection[str]) -> Any:
    return Literal[tuple(names)]  # pyright: ignore[reportInvalidTypeForm]


def keywords(function: Callable[..., Any], *, but: Collection[str] = ()) -> Settings:
    """The parameters of a function or class that have a default."""
    return {name: setting for name, setting in _keywords(function).items() if name not in but}


@cache
def _keywords(function: Callable[..., Any]) -> Settings:
    is_made_by_init = isinstance(function, type) and not is_dataclass(function)
    hints = get_type_hints(function.__init__ if is_made_by_init else function)
    return {
        name: Setting(hints[name], parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty
    }


def _actor_settings(kind: str) -> Settings:
    actor, wired = keywords(make_actor, but=("sparsity",)), {}
    actor["masks"] = Setting(File | list[File | None] | None, None)
    if kind == "connectome":
        wired = {"file": Setting(File | None, None)}
        wired |= keywords(make_connectome_actor, but=("connectome",))
        actor = {name: wired.pop(name) for name in actor if name in wired}
    actor["execution"] = Setting(Execution, MaskedLinear.execution)
    return _under("actor", actor) | _under("connectome", wired)


def _env_settings(name: str) -> Settings:
    own = {"id": Setting(str | None, None)} if name == "gym" else keywords(TASKS[name])
    return _under("env", {"num_envs": keywords(make_env)["num_envs"], **own})


def _under(section: str, settings: Settings) -> Settings:
    return {f"{section}.{name}": setting for name, setting in settings.items()}
