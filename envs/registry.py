"""Finds an env by name."""

from dataclasses import fields
from typing import Any

import gymnasium
import torch

from .base import BatchedEnv
from .fly import FlyEnv
from .gym.adapter import GymEnv
from .task import Task
from .tasks.fixation.task import Fixation
from .tasks.homing.task import Homing
from .tasks.hover.task import Hover
from .tasks.plume.task import Plume, PlumeMemory

TASKS: dict[str, type[Task]] = {
    "plume": Plume,
    "plume_memory": PlumeMemory,
    "homing": Homing,
    "hover": Hover,
    "fixation": Fixation,
}


def make_env(
    name: str = "plume",
    *,
    num_envs: int = 1,
    seed: int | None = None,
    device: torch.device | str = "cpu",
    **settings: Any,
) -> BatchedEnv:
    """`num_envs` copies of a fly task or a Gymnasium env, as one TorchRL env.

    `settings` go to the task or to Gymnasium. `device="auto"` takes CUDA where there is one.
    """
    device = resolve_device(device)
    if name in TASKS:
        render_mode = settings.pop("render_mode", None)
        task = make_task(name, **settings)
        return FlyEnv(task, num_envs=num_envs, seed=seed, device=device, render_mode=render_mode)
    # Gymnasium also takes "module:id", and ids with no version.
    known = {spec_id.rsplit("-v", 1)[0] for spec_id in gymnasium.registry}
    if not isinstance(name, str) or (":" not in name and name.rsplit("-v", 1)[0] not in known):
        raise ValueError(
            f"unknown env {name!r}: choose from {', '.join(TASKS)}, "
            "or give a Gymnasium id such as CartPole-v1"
        )
    return GymEnv(name, num_envs=num_envs, seed=seed, device=device, **settings)


def make_task(name: str, **settings: Any) -> Task:
    if name not in TASKS:
        raise ValueError(f"unknown task {name!r}: choose from {', '.join(TASKS)}")
    valid = [field.name for field in fields(TASKS[name])]
    if unknown := [key for key in settings if key not in valid]:
        raise ValueError(f"{name} has no setting {unknown[0]!r}: choose from {', '.join(valid)}")
    return TASKS[name](**settings)


def resolve_device(device: torch.device | str) -> torch.device:
    """The device that a name stands for, or a `ValueError` if this machine lacks it."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"unknown device {device!r}: choose auto, cpu, cuda or cuda:N") from None
    if resolved.type != "cuda":
        return resolved
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        valid = ", ".join(["auto", "cpu", *(f"cuda:{index}" for index in range(count))])
        raise ValueError(f"this machine has no CUDA device {str(device)!r}: choose from {valid}")
    return torch.device("cuda", torch.cuda.current_device()) if resolved.index is None else resolved
