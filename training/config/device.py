"""What `device=auto` stands for in one run."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from ...agents.storage import read_state
from ...envs.fly import FlyEnv
from ...envs.registry import MadeEnv, resolve_device
from ..runs.folder import CHECKPOINTS
from .files import user_path
from .resolve import Config

# Envs × parameters. An H100 without graphs passed its host's CPU near 14M with PPO, and near 10M
# with an LSTM and TRPO (docs/gpu.md).
_WORK_FOR_A_GPU = 15_000_000
# Where each step crosses to the host and back. The CPU's kernels serve networks up to about this.
_LARGE_NETWORKS = 500_000

Measure = Callable[[], tuple[MadeEnv, int]]


def chosen_device(config: Config, measure: Measure) -> str:
    """`measure` gives one copy of the env, and the count of both networks' parameters."""
    if config["device"] != "auto":
        return config["device"]
    gpu, log = resolve_device("auto"), logging.getLogger("sparsefly")
    saved = config.get("resume") and _saved_kind(user_path(config["resume"]))
    if gpu.type == "cpu":
        if saved == "cuda":
            log.warning("This run was on a GPU, and goes on on the CPU, with other random draws")
        return "cpu"
    if saved:
        takes_gpu, reason = saved == "cuda", "the run was on that kind of device"
    else:
        takes_gpu, reason = _by_rule(config["env"]["num_envs"], *measure())
    device = str(gpu) if takes_gpu else "cpu"
    log.info("device=auto takes %s, as %s", device, reason)
    return device


def _by_rule(copies: int, example: MadeEnv, parameters: int) -> tuple[bool, str]:
    if not isinstance(example, FlyEnv) and parameters < _LARGE_NETWORKS:
        return False, f"the env steps on the host, and {parameters:,} parameters are few"
    envs = copies * example.batch_size.numel()
    is_enough = envs * parameters >= _WORK_FOR_A_GPU
    work = f"{envs:,} envs × {parameters:,} parameters"
    return is_enough, f"{work} {'reach' if is_enough else 'are under'} {_WORK_FOR_A_GPU:,}"


def _saved_kind(folder: Path) -> str | None:
    """That of the newest checkpoint that can be read. Its name is its frames, padded with zeros."""
    for path in sorted((folder / CHECKPOINTS).glob("[0-9]*.safetensors"), reverse=True):
        with suppress(ValueError, OSError, KeyError):
            random = read_state(path, "checkpoint")["trainer"]["cuda_random"]
            return "cuda" if isinstance(random, torch.Tensor) else "cpu"
    return None
