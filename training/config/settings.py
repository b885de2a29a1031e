"""The keys of a config, with their types and defaults, as read from the Python signatures."""

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import Field

from ...agents import PPO, SET, TRPO, GradualPruning, OnlineActorCritic, ReDo, RigL, UnitPruning
from ...agents.checks import Count, Natural
from ...agents.connectome import make_connectome_actor
from ...agents.connectome.reader import File
from ...agents.masks.allocation import Sparsity
from ...agents.masks.layers import MaskedLinear
from ...agents.masks.sparse_choice import Execution
from ...agents.networks.build import CellName, make_actor, make_critic
from ...agents.schedules import Sparsifying
from ...envs.registry import TASKS, make_env
from ..runs.origin import init_from
from ..runs.run import Run
from ..tracking.destination import default_experiment
from ..trainer import Trainer
from .imports import Code
from .values import choice_of

ALGORITHMS: dict[str, Any] = {"ppo": PPO, "trpo": TRPO, "online_ac": OnlineActorCritic}
PRUNING: dict[str, Any] = {"none": Sparsifying, "gradual": GradualPruning, "set": SET, "rigl": RigL}

USER_ENVS = {"gym": "env.id", "custom": "env.factory"}  # with the key that names the task

Seed = Annotated[Natural, Field(lt=2**63, description="a whole number from 0 to 2**63 - 1")]
_Unbounded = Annotated[float, Field(allow_inf_nan=True)]
_Device = Annotated[
    str, Field(pattern=r"^(auto|(cpu|cuda)(:\d+)?)$", description="auto, cpu, cuda or cuda:N")
]


class Setting(NamedTuple):
    kind: Any
    default: Any


Settings = dict[str, Setting]
# In Python these take keys and modules. A Tuple's items are named by numbers.
_OWN_NETWORK = {
    "in_keys": Setting(list[str | int] | None, None),
    "body": Setting(Code | None, None),
    "memory": Setting(CellName | Code | None, None),
    "masks": Setting(File | list[File | None] | None, None),
}


@dataclass(frozen=True, kw_only=True)
class _Experiment:
    """The settings that only the command line has."""

    total_frames: Count = 1_000_000
    seed: Seed = 0
    device: _Device = "auto"
    threads: Annotated[Count, Field(le=1024)] | None = None
    run_dir: Annotated[str, Field(min_length=1, description="a folder")] | None = None
    resume: str | None = None


def all_variants() -> dict[str, tuple[str, ...]]:
    """The keys that decide which other keys there are. The first choice is the default."""
    return {
        "agent.algorithm": tuple(ALGORITHMS),
        "env.name": (*TASKS, *USER_ENVS),  # a user may have added to them
        "actor.kind": ("standard", "connectome"),
        "pruning.method": tuple(PRUNING),
    }


def settings_for(variants: dict[str, str]) -> Settings:
    """Every valid key, given a choice for each of `all_variants`."""
    pruning = keywords(PRUNING[variants["pruning.method"]], but=("critic_sparsity",))
    trainer = keywords(Trainer)
    run = keywords(Run, but=("config", "tags", "resume"))
    sparsity = pruning.pop("sparsity", keywords(make_actor)["sparsity"])
    settings = {
        **keywords(_Experiment),
        "frames_per_batch": trainer["frames_per_batch"],
        "backend": trainer["backend"],
        "diagnostics_every": trainer["diagnostics_every"],
        "sparsity": Setting(Sparsity, sparsity.default),
        "init.run": Setting(File | None, None),
        "init.weights": keywords(init_from)["weights"],
        "agent.name": Setting(str, None),
        **{key: Setting(choice_of(names), names[0]) for key, names in all_variants().items()},
        **_under("agent", keywords(ALGORITHMS[variants["agent.algorithm"]], but=("penalties",))),
        **_actor_settings(variants["actor.kind"]),
        **_under("critic", keywords(make_critic) | _OWN_NETWORK),
        "critic.sparsity": Setting(Sparsity | None, None),
        **_under("pruning", pruning),
        **_under("shrink", keywords(UnitPruning)),
        "shrink.hidden": Setting(keywords(UnitPruning)["hidden"].kind | None, None),
        **_under("redo", keywords(ReDo)),
        "redo.threshold": Setting(keywords(ReDo)["threshold"].kind | None, None),
        **_env_settings(variants["env.name"]),
        "collector.kind": trainer["collector"],
        "collector.address": trainer["ray_address"],
        "collector.timeout": trainer["worker_timeout"],
        "collector.workers": trainer["workers"],
        "tracking.enabled": Setting(bool, run.pop("tracking").default),
        "tracking.uri": Setting(str | None, None),
        "tracking.experiment": run.pop("experiment")._replace(default=default_experiment()),
    }
    return settings | run


def keywords(function: Callable[..., Any], *, but: Collection[str] = ()) -> Settings:
    """The parameters of a function or class whose default is plain data."""
    return {name: setting for name, setting in _keywords(function).items() if name not in but}


@cache
def _keywords(function: Callable[..., Any]) -> Settings:
    is_made_by_init = isinstance(function, type) and not is_dataclass(function)
    hints = get_type_hints(function.__init__ if is_made_by_init else function, include_extras=True)
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    for field in fields(function) if is_dataclass(function) else ():
        if field.init and callable(field.default_factory):
            defaults[field.name] = field.default_factory()
    return {
        name: Setting(_Unbounded if default == math.inf else hints[name], default)
        for name, default in defaults.items()
        if isinstance(default, int | float | str | list | tuple | None)
    }


def _actor_settings(kind: str) -> Settings:
    actor, wired = keywords(make_actor, but=("sparsity",)) | _OWN_NETWORK, {}
    if kind == "connectome":
        wired = {"file": Setting(File | None, None)}
        wired |= keywords(make_connectome_actor, but=("connectome",))
        actor = {name: wired.pop(name) for name in actor if name in wired}
    actor["execution"] = Setting(Execution, MaskedLinear.execution)
    return _under("actor", actor) | _under("connectome", wired)


def _env_settings(name: str) -> Settings:
    made = keywords(make_env)
    settings = {"env.num_envs": Setting(Count, made["num_envs"].default)}
    if name not in USER_ENVS:
        return settings | _under("env", keywords(TASKS[name]))
    return settings | {
        USER_ENVS[name]: Setting((str if name == "gym" else Code) | None, None),
        "env.wrappers": Setting(list[Code], []),
        "env.action_mask": made["action_mask"],
    }


def _under(section: str, settings: Settings) -> Settings:
    return {f"{section}.{name}": setting for name, setting in settings.items()}
