"""What the loop does differently on a GPU: it asks for a captured rollout, and it seldom waits."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from math import isfinite
from typing import Any

from tensordict import TensorDictBase

from ..agents import PPO, TRPO
from ..agents.backends import Backend
from ..agents.readout import Reading
from ..agents.seam import stage
from ..collectors.base import Rollouts
from ..collectors.fast import FastRollouts
from ..collectors.steppers import owns
from ..envs.fly import FlyEnv
from ..envs.gym.adapter import GymEnv
from .episodes import check_finite, watched_sum


def collect(collector: Rollouts, backend: Backend) -> TensorDictBase:
    """The next batch, from a graph if the env steps on the device."""
    if not (backend.has_graphs and type(collector) is FastRollouts):
        return collector.collect()
    env = collector._env
    if isinstance(env, GymEnv) or getattr(env, "render_mode", None):
        backend.report("rollout", "the env steps or draws on the host")
        return collector.collect()
    # Unless a subclass reads it, the count of frames only chooses the stage of a curriculum.
    is_fly = isinstance(env, FlyEnv) and owns(env, "frames", "raw_step", "raw_reset")
    with env._episodes.counting_from_stage(collector._steps) if is_fly else nullcontext():
        return _rollout(collector)


@stage("rollout", always=False)
def _rollout(collector: Rollouts) -> TensorDictBase:
    return collector.collect()


def can_check_late(agent: Any, env: Any, backend: Backend) -> bool:
    """Whether a NaN may be looked for after the update, with the update's own figures.

    These two keep it from their weights. A fly env can't be saved after one in any case.
    """
    if not backend.has_graphs:
        return False
    is_ours = getattr(agent.update, "__func__", None) in (PPO.update, TRPO.update)
    return is_ours and isinstance(env, FlyEnv)


@contextmanager
def checking_late(
    batch: TensorDictBase, env_name: str, frames: int, policy_keys: Collection[Any]
) -> Iterator[None]:
    """`check_finite` on leaving, also in place of an error that the NaN has caused."""
    total = Reading(watched_sum(batch, policy_keys).view(1))
    try:
        yield
    except Exception:
        check_finite(batch, env_name, frames, policy_keys)
        raise
    if not isfinite(total.get()[0]):
        check_finite(batch, env_name, frames, policy_keys)
