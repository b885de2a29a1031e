"""Finds an env by name."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import gymnasium
import torch
from torchrl.envs import EnvBase

from .base import BatchedEnv, checked_count
from .fly import FlyEnv
from .gym.adapter import GymEnv
from .recipe import Recipe
from .serial import TorchRLCopies
from .task import Task
from .tasks import Fixation, Homing, Hover, Plume, PlumeMemory

MadeEnv = BatchedEnv | TorchRLCopies  # these have `num_envs`, `replica` and `for_evaluation`
_MANY_FLIES, _LARGE_IMAGE = 2048, 64 * 64
TASKS: dict[str, type[Task]] = {}
BUILT_IN = {
    "plume": Plume,
    "plume_memory": PlumeMemory,
    "homing": Homing,
    "hover": Hover,
    "fixation": Fixation,
}


def _gymnasium_id(name: str) -> str:
    return f"sparsefly/{name.title().replace('_', '')}-v0"


def register_task(name: str, task_class: type[Task]) -> None:
    """Make a task known to `make_env`, and `my_task` to Gymnasium as `sparsefly/MyTask-v0`."""
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise ValueError(f"task_class must be a subclass of Task, not {task_class!r}")
    if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9]*(_[a-z0-9]+)*", name)):
        raise ValueError(f"a task's name must be in lower case, like my_task, not {name!r}")
    if name in ("gym", "custom") or BUILT_IN.get(name, task_class) is not task_class:
        raise ValueError(f"the name {name!r} is built in: choose another")
    gymnasium.register(
        _gymnasium_id(name),
        entry_point=f"{__package__}.gym.tasks:GymTask",
        vector_entry_point=f"{__package__}.gym.tasks:GymVectorTask",
        kwargs={"task": name},
    )
    TASKS[name] = task_class


for _name, _task_class in BUILT_IN.items():
    register_task(_name, _task_class)


def make_env(
    name: str | Callable[..., Any] = "plume",
    *,
    num_envs: int = 1,
    seed: int | None = None,
    device: torch.device | str = "cpu",
    wrappers: Sequence[Callable[[Any], Any]] = (),
    action_mask: bool = True,
    **settings: Any,
) -> Any:
    """`num_envs` copies of a fly task, a Gymnasium id or what a factory returns, as a TorchRL env.

    `settings` go to the task, to Gymnasium or to the factory, which returns a Gymnasium or TorchRL
    env. Each of `wrappers` is called on each copy. With `action_mask`, a Gymnasium env's mask of
    valid actions is passed on. `device="auto"` takes a GPU, if there is one, for 2,048 flies or
    more and for a Gymnasium env with large images. It is likely to be the slower for all else.
    """
    if not (isinstance(wrappers, list | tuple) and all(map(callable, wrappers))):
        raise ValueError(f"wrappers must be a list of classes or functions, not {wrappers!r}")
    if not isinstance(action_mask, bool):
        raise ValueError(f"action_mask must be True or False, not {action_mask!r}")
    return make_from(Recipe(name, settings, tuple(wrappers), action_mask), num_envs, seed, device)


def make_from(recipe: Recipe, num_envs: int, seed: Any, device: torch.device | str) -> MadeEnv:
    """`make_env`, for settings that may share a name with its own arguments."""
    name, num_envs, is_free = recipe.source, checked_count(num_envs), device == "auto"
    device = resolve_device(device)
    if isinstance(name, str) and name in TASKS:
        if recipe.wrappers:
            raise ValueError(f"wrappers need a Gymnasium env, such as {_gymnasium_id(name)}")
        settings = dict(recipe.settings)
        render_mode = settings.pop("render_mode", None)
        task = make_task(name, **settings)
        device = _if_it_pays(device, num_envs >= _MANY_FLIES) if is_free else device
        return FlyEnv(task, num_envs=num_envs, seed=seed, device=device, render_mode=render_mode)
    if isinstance(name, EnvBase | gymnasium.Env):
        raise ValueError("make_env needs a function or class that builds the env, not the env")
    # Gymnasium also takes "module:id", and ids with no version.
    known = {spec_id.rsplit("-v", 1)[0] for spec_id in gymnasium.registry}
    is_id = isinstance(name, str) and (":" in name or name.rsplit("-v", 1)[0] in known)
    if not (is_id or callable(name)):
        raise ValueError(
            f"unknown env {name!r}: choose from {', '.join(TASKS)}, "
            "or give a Gymnasium id such as CartPole-v1"
        )
    first = recipe.make()
    if is_free:
        shape = first.observation_space.shape if isinstance(first, gymnasium.Env) else None
        device = _if_it_pays(device, math.prod(shape or ()) >= _LARGE_IMAGE)
    if isinstance(first, gymnasium.Env):
        return GymEnv.make(recipe, num_envs, seed, device, first)
    first.close(raise_if_closed=False)
    if isinstance(first, BatchedEnv) and first.device == device and recipe.action_mask:
        return first.replica(num_envs * first.num_envs, seed)  # one batch is far faster
    return TorchRLCopies(recipe, num_envs, seed, device)


def _if_it_pays(device: torch.device, pays: bool) -> torch.device:
    """An env knows nothing of the networks, so it goes by those that suit it by default."""
    if device.type == "cuda":
        device = device if pays else torch.device("cpu")
        logging.getLogger("sparsefly").info('device="auto" takes %s for this env', device)
    return device


def make_task(name: str, **settings: Any) -> Task:
    if name not in TASKS:
        raise ValueError(f"unknown task {name!r}: choose from {', '.join(TASKS)}")
    valid = [field.name for field in fields(TASKS[name])]
    if unknown := [key for key in settings if key not in valid]:
        raise ValueError(f"{name} has no setting {unknown[0]!r}: choose from {', '.join(valid)}")
    return TASKS[name](**settings)


def resolve_device(device: torch.device | str) -> torch.device:
    """The device that a name stands for, or a `ValueError` if this machine lacks it."""
    is_free = device == "auto"
    if is_free:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"unknown device {device!r}: choose auto, cpu, cuda or cuda:N") from None
    if resolved.type == "mps":
        raise ValueError("mps has no float64, in which running statistics are kept: choose cpu")
    if resolved.type != "cuda":
        return resolved
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        valid = ", ".join(["auto", "cpu", *(f"cuda:{index}" for index in range(count))])
        raise ValueError(f"this machine has no CUDA device {str(device)!r}: choose from {valid}")
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if problem := _missing_kernels(index):
        if not is_free:
            raise ValueError(f"{problem}: install a build of torch that has them, or choose cpu")
        logging.getLogger(__name__).warning("Using the CPU, as %s", problem)
        return torch.device("cpu")
    return torch.device("cuda", index)


def _missing_kernels(index: int) -> str | None:
    """Torch calls such a card available, and fails only at its first kernel."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # ROCm
        return None
    card = torch.cuda.get_device_capability(index)
    for kind, major, minor in built:
        # Machine code serves later cards of its own generation, and PTX serves all later ones.
        if (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0]):
            return None
    return (
        f"torch {torch.__version__} has no kernels for cuda:{index}, whose compute capability is "
        f"{card[0]}.{card[1]}"
    )
