"""Follows episodes across batches, and notices a batch from which nothing can be learnt."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor
from torchrl.data import Bounded
from torchrl.envs import EnvBase

from ..agents.networks.modules import Actor
from ..agents.readout import Reading
from ..agents.seam import stage
from ..collectors.fitting import action_specs

_FEWEST_TO_JUDGE = 32  # steps


class Finished(NamedTuple):
    """Totals over the episodes that ended."""

    episodes: float = 0
    returns: float = 0.0
    lengths: float = 0.0
    successes: float = 0.0

    def plus(self, other: "Finished") -> "Finished":
        return Finished(*map(math.fsum, zip(self, other, strict=True)))


class EpisodeTracker:
    def __init__(self) -> None:
        self._running: Tensor | None = None  # [2, env]: the return and length so far

    def add(self, batch: TensorDictBase) -> Reading:
        """The fields of `Finished`."""
        return Reading(self._totals(batch))

    @stage("episodes", always=False)
    def _totals(self, batch: TensorDictBase) -> Tensor:
        # On the host, NumPy's calls cost less.
        xp: Any = np if (on_host := (ends := batch["next", "done"]).is_cpu) else torch

        def by_env(values: Tensor) -> Any:
            return (values.numpy(force=True) if on_host else values).reshape(-1, batch.shape[-1])

        reward, done = by_env(batch["next", "reward"].double()), by_env(ends)
        gains = xp.stack([reward, xp.ones_like(reward)])
        if self._running is not None and self._running.shape[1] == len(reward):
            # An episode that starts here without one having ended belongs to a restarted env.
            goes_on = ~by_env(batch["is_init"])[:, 0] if "is_init" in batch else 1
            running = self._running.to(ends.device)
            gains[:, :, 0] += (running.numpy() if on_host else running) * goes_on
        count = done.cumsum(1)
        has_ended = count + ~done <= count[:, -1:]
        self._running = torch.as_tensor((gains * ~has_ended).sum(2))
        success = batch.get(("next", "success"), None)
        won = ~has_ended if success is None else by_env(success) != 0
        totals = [done.sum(), *(gains * has_ended).sum((1, 2)), (won & done).sum()]
        return torch.as_tensor(np.array(totals)) if on_host else torch.stack(totals)

    def state_dict(self) -> dict[str, Any]:
        return {"running": self._running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running = state["running"]


class Fault(NamedTuple):
    step: int
    copy: int
    name: str


def check_finite(
    batch: TensorDictBase, env_name: str, frames_before: int, policy_keys: Collection[Any] = ()
) -> None:
    """Raise before the agent can learn from a NaN, so that no weight or checkpoint holds one."""
    if found := non_finite(batch, batch.shape[-1], policy_keys):
        step = found.step + frames_before // (batch.numel() // batch.shape[-1])
        raise FloatingPointError(
            f"{env_name} returned a non-finite {found.name} in copy {found.copy}, at that copy's "
            f"step {step}"
        )


def non_finite(
    batch: TensorDictBase, steps: int, policy_keys: Collection[Any], copies: Any = True
) -> Fault | None:
    """The first in a batch of `steps` steps, among the `copies` that an array marks."""
    found = []
    for key in _watched(batch, policy_keys) if _may_hold_nan(batch, policy_keys) else ():
        bad = ~batch[key].isfinite().reshape(batch.numel() // steps, steps, -1).all(-1)
        name = key if isinstance(key, str) else ".".join(key).removeprefix("next.")
        places = np.argwhere(bad.T.cpu().numpy() & copies)
        found += [Fault(step, copy, name) for step, copy in places[:1].tolist()]
    return min(found, default=None)


def _may_hold_nan(batch: TensorDictBase, policy_keys: Collection[Any]) -> bool:
    entries = [batch[key] for key in _watched(batch, policy_keys)]
    if all(each.is_cpu and each.dtype is torch.float32 for each in entries):  # quicker
        return not all(np.isfinite(each.numpy(force=True)).all() for each in entries)
    return not math.isfinite(watched_sum(batch, policy_keys))


def watched_sum(batch: TensorDictBase, policy_keys: Collection[Any]) -> Any:
    """It is finite if all that the env gave is."""
    return sum(batch[key].sum(dtype=torch.float64) for key in _watched(batch, policy_keys))


def _watched(batch: TensorDictBase, policy_keys: Collection[Any]) -> list[Any]:
    """Each real entry under `next`, and before the step too, but not the `policy_keys`."""
    given: Any = batch.get("next").items(True, True)
    real = [key for key, value in given if key != "reward" and value.is_floating_point()]
    real = [key for key in real if unravel_key(("next", key)) not in policy_keys]
    watched: list[Any] = [*real, *(("next", key) for key in (*real, "reward"))]
    return [unravel_key(key) for key in watched if key in batch]


def out_of_reach(batch: TensorDictBase, env: Any, actor: Any) -> str | None:
    """A user's actor need not know the box. If it never gets near, clipping leaves no gradient."""
    if isinstance(actor, Actor) or not isinstance(env, EnvBase) or batch.numel() < _FEWEST_TO_JUDGE:
        return None
    for key, spec in action_specs(env, actor).items():
        action = batch.get(key, None)
        if isinstance(spec, Bounded) and spec.dtype.is_floating_point and action is not None:
            low, high = (
                side.reshape(env.batch_size.numel(), 1, -1) for side in (spec.low, spec.high)
            )
            action = action.reshape(len(low), batch.shape[-1], -1).to(low.device)
            sides = (action < low, action > high) if action.shape[-1] == low.shape[-1] else ()
            if any(beyond.flatten(0, 1).all(0).any() for beyond in sides):
                return (
                    f"a whole batch of the actor's {key!r} lay outside the env's bounds, and was "
                    "clipped to one value. Give its distribution the bounds, or use make_actor"
                )
    return None


def env_name(env: Any) -> str:
    return getattr(env, "id", None) or type(getattr(env, "task", env)).__name__
