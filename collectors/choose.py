"""Builds a collector by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchrl.envs import EnvBase

from .base import RawEnv, Rollouts
from .fast import FastRollouts
from .stock import StockRollouts
from .workers import WorkerRollouts

COLLECTORS = ("fast", "sync", "multi_sync")


def make_collector(
    env: EnvBase | Callable[[], EnvBase],
    policy: Any,
    *,
    frames_per_batch: int,
    kind: str = "fast",
    workers: int = 2,
) -> Rollouts:
    """Iterate over the result for batches, each collected with the policy as it then is.

    "fast" falls back to "sync" for an env or policy that it can't speed up. "multi_sync" shares
    the envs of `make_env` out among `workers`. Any other env must come as a function that builds
    it, which each worker calls.
    """
    if kind not in COLLECTORS:
        raise ValueError(f"unknown collector {kind!r}: choose from {', '.join(COLLECTORS)}")
    example = env if isinstance(env, EnvBase) else env()
    envs = example.batch_size.numel()
    if kind in ("fast", "sync"):
        is_fast = kind == "fast" and FastRollouts.serves(example, policy)
        steps = _steps(frames_per_batch, envs)
        return (FastRollouts if is_fast else StockRollouts)(example, policy, steps)

    if type(workers) is not int or workers < 1:
        raise ValueError(f"workers must be a whole number of at least 1, not {workers!r}")
    if example is not env:
        example.close()
        make, envs = partial(_seeded, env), envs * workers
    elif not (isinstance(env, RawEnv) and hasattr(type(env), "replica")):
        raise ValueError(f"{kind} can't copy this env: pass a function that builds it instead")
    elif envs % workers:
        raise ValueError(f"{envs} envs can't be shared evenly among {workers} workers")
    else:
        make = partial(env.replica, envs // workers)
    return WorkerRollouts(make, policy, _steps(frames_per_batch, envs) * envs, workers)


def _steps(frames_per_batch: int, envs: int) -> int:
    if type(frames_per_batch) is not int or frames_per_batch < 1 or frames_per_batch % envs:
        raise ValueError(
            f"frames_per_batch must be a positive multiple of the {envs} envs, "
            f"not {frames_per_batch!r}"
        )
    return frames_per_batch // envs


def _seeded(make: Any, seed: int) -> EnvBase:
    env = make()
    env.set_seed(seed)
    return env
