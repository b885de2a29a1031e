"""Scores a policy on whole episodes."""

import logging
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from ..agents.checks import Count, checked
from ..agents.networks.modes import evaluating
from ..collectors.stock import prepared
from ..envs.fly import FlyEnv
from ..envs.gym.adapter import GymEnv
from ..envs.registry import MadeEnv
from ..envs.task import Flight
from .config.memory import check_evaluation
from .episodes import env_name, non_finite

_LONGEST_EPISODE = 100_000  # for an env with no time limit, in which a good policy never ends
_OTHER_ENVS_EPISODES = 10


@dataclass(frozen=True)
class Evaluation:
    """One entry for each episode. `successes` is None where the task defines no success."""

    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray | None
    flights: list[Flight]  # empty except on fly tasks
    cut_short: int = 0  # episodes that had not ended after 100,000 steps

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else float(self.successes.mean())


@checked
def evaluate(
    policy: Any, env: EnvBase, *, episodes: Count | None = None, seed: int = 0
) -> Evaluation:
    """Run the policy's likeliest actions, without changing it.

    An env from `make_env` is left alone: its task's evaluation runs on a new copy. Any other env
    is reset and used itself. Each copy gives the same number of episodes, so that short ones are
    not favoured. Torch's generators are left as they were.
    """
    check_evaluation(episodes, env)
    with keeping_generators(), evaluating(policy):
        result = _evaluate(policy, env, episodes, seed)
    if result.cut_short:
        logging.getLogger("sparsefly").warning(
            f"{result.cut_short} of {len(result.returns)} evaluation episodes were cut at "
            f"{_LONGEST_EPISODE:,} steps, and count as far as they got. Give the env a time limit"
        )
    return result


def keeping_generators() -> AbstractContextManager[None]:
    """An env may draw from torch's generators, or seed them, which reaches every GPU."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return torch.random.fork_rng(list(gpus), device_type="cuda")


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Python's and NumPy's, which all copies of a user's env may share."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _blaming(env: EnvBase) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while evaluating on {env_name(env)}")
        raise


def _evaluate(policy: Any, env: EnvBase, episodes: int | None, seed: int) -> Evaluation:
    if isinstance(env, MadeEnv):
        with _blaming(env):
            copy = env.for_evaluation(episodes, seed)
        with closing(copy):
            return _one_episode_each(policy, copy)
    env.set_seed(seed)
    rounds = -(-(episodes or _OTHER_ENVS_EPISODES) // env.batch_size.numel())
    parts = [_one_episode_each(policy, env) for _ in range(rounds)]
    successes = [part.successes for part in parts if part.successes is not None]
    return Evaluation(
        np.concatenate([part.returns for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate(successes) if successes else None,
        [],
        sum(part.cut_short for part in parts),
    )


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def _one_episode_each(policy: Any, env: EnvBase) -> Evaluation:
    stepped, device = prepared(env, policy), next(policy.parameters()).device
    with _blaming(env):
        now = stepped.reset()
    count = env.batch_size.numel()
    returns, lengths = np.zeros(count), np.zeros(count, np.int64)
    running, successes = np.ones(count, bool), np.zeros(count, bool)
    states = [env.state] if isinstance(env, FlyEnv) else []
    has_success = False
    while running.any() and lengths.max() < _LONGEST_EPISODE:
        chosen = policy(now.to(device)).to(env.device or "cpu")
        with _blaming(env):
            step = stepped.step(chosen)
        if found := non_finite(step, 1, getattr(policy, "out_keys", ()), running):
            raise FloatingPointError(
                f"{env_name(env)} returned a non-finite {found.name} in copy {found.copy}, at step "
                f"{lengths.max()} of an evaluation episode"
            )
        outcome = step["next"].cpu()
        returns += np.where(running, outcome["reward"].numpy().reshape(count), 0.0)
        lengths += running
        ends = running & outcome["done"].numpy().reshape(count)
        if has_success := "success" in outcome:
            successes |= ends & outcome["success"].bool().numpy().reshape(count)
        running &= ~ends
        if isinstance(env, FlyEnv):
            states.append(env.state)
        with _blaming(env):
            now = stepped.maybe_reset(stepped.step_mdp(step))
    paths = torch.stack(states, 1).cpu().numpy() if states else []
    flights = [
        Flight(p[: n + 1], bool(s)) for p, n, s in zip(paths, lengths, successes, strict=False)
    ]
    has_success = env.defines_success if isinstance(env, GymEnv) else has_success
    return Evaluation(
        returns, lengths, successes if has_success else None, flights, int(running.sum())
    )
