"""Runs a fly task as a batched TorchRL env."""

import zlib
from collections import OrderedDict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded

from .base import BatchedEnv, Tensors
from .drawing import render_frame
from .plume import Plume
from .task import Flight, Start, Task, compiled

# Episode starts are drawn ahead, into a pool that is renewed at fixed intervals. A reset is then a
# copy, and the host never needs to know how many envs finished.
_STEPS_PER_POOL = 64
_STARTS_PER_ENV = 4
_SMALLEST_POOL = 64
_STATE_FORMAT = 1


class FlyEnv(BatchedEnv):
    """`num_envs` flies in one task, which is the odour plume unless another is given.

    Actions are clipped to [-1, 1]. `success` is true on the last step of a successful episode. In
    a task with forced steps, `forced` marks the observations whose action will be ignored.
    With `render_mode="rgb_array"`, each episode is recorded for `render`.
    """

    def __init__(
        self,
        task: Task | None = None,
        *,
        num_envs: int = 1,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        render_mode: str | None = None,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"unknown render_mode {render_mode!r}: choose rgb_array or None")
        task = Plume() if task is None else task
        flags = ("success", "forced") if task.has_forced_steps else ("success",)
        actions = Bounded(-1.0, 1.0, torch.Size([task.action_size]), dtype=torch.float32)
        super().__init__(num_envs, task.observation_shape, actions, flags, device)
        self.task, self.render_mode = task, render_mode
        self._trails: dict[int, Flight] = {}
        self._never = torch.zeros(num_envs, 1, dtype=torch.bool, device=device)
        self._no_noise = torch.zeros(num_envs, 0, device=device)
        # The meta device has no generator of its own, and takes the CPU's.
        self._generator = torch.Generator("cpu" if self._never.is_meta else device)
        self.reseed(seed)

    @property
    def state(self) -> Tensor:
        """The physical state, with one row for each env. The task names its columns."""
        return self._now.state

    def reseed(self, seed: int | None) -> None:
        """Seed and restart this env. Unlike `set_seed`, it leaves torch's global generator alone."""
        if not (seed is None or (isinstance(seed, int | np.integer) and seed >= 0)):
            raise ValueError(f"seed must be a whole number of at least 0, not {seed!r}")
        # Mixing keeps this stream apart from torch's global one when both are given the same seed.
        self._generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        self.raw_reset()

    def render(self, index: int = 0) -> np.ndarray:
        """One env's episode so far, as RGB bytes of shape `[height, width, 3]`."""
        if self.render_mode is None:
            raise ValueError('to render, make the env with render_mode="rgb_array"')
        return render_frame(self.task, self._trails[range(self.num_envs)[index]])

    def raw_reset(self, which: Tensor | None = None) -> Tensors:
        if which is None:
            self._now = self.task.starts(self._uniform, self.num_envs)
            self._renew_pool()
            which = ~self._never
        elif which.shape != self._never.shape:
            raise ValueError(
                f"which must have shape ({self.num_envs}, 1), not {tuple(which.shape)}"
            )
        else:
            restart = _restart_on_cpu if which.is_cpu else _restart
            self._now, self._taken = restart(self._now, self._pool, self._taken, which)
        if self.render_mode:
            self._start_trails(which)
        return self._entries(which, self._never)

    def raw_step(self, action: Tensor) -> Tensors:
        state, noise = self._now.state, self._no_noise
        if action.shape != (self.num_envs, self.task.action_size):
            wanted = (self.num_envs, self.task.action_size)
            raise ValueError(f"actions must have shape {wanted}, not {tuple(action.shape)}")
        if size := self.task.noise_size:
            noise = torch.randn(self.num_envs, size, generator=self._generator, device=state.device)
        advance = self.task.step_compiled if state.is_cpu else self.task.step
        step = advance(state, action.float().clamp(-1.0, 1.0).contiguous(), noise)
        self._now = Start(step.state, step.observation)
        self._pool_age += 1
        if self._pool_age == _STEPS_PER_POOL:
            self._renew_pool()
        if self.render_mode:
            self._extend_trails(step.success)
        entries = self._entries(self._never, step.success.unsqueeze(1))
        entries["reward"] = step.reward.unsqueeze(1)
        entries["terminated"] = step.terminated.unsqueeze(1)
        entries["truncated"] = step.truncated.unsqueeze(1)
        return entries

    def replica(self, num_envs: int, seed: int) -> Self:
        return type(self)(self.task, num_envs=num_envs, seed=seed, device=self._never.device)

    def for_evaluation(self, episodes: int | None = None, seed: int = 0) -> Self:
        task = self.task.for_evaluation()
        count = task.evaluation_episodes if episodes is None else episodes
        return type(self)(task, num_envs=count, seed=seed, device=self._never.device)

    def state_dict(self, *args: Any, **kwargs: Any) -> OrderedDict[str, Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Everything needed to go on exactly from here, random draws included."""
        return OrderedDict(
            format=_STATE_FORMAT,
            task=type(self.task).__name__,
            generator=self._generator.get_state(),
            now=[tensor.clone() for tensor in self._now],
            pool=[tensor.clone() for tensor in self._pool],
            taken=self._taken.clone(),
            pool_age=self._pool_age,
        )

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        if (version := state_dict.get("format")) != _STATE_FORMAT:
            raise ValueError(f"the saved env state has format {version!r}, not {_STATE_FORMAT}")
        saved = state_dict["task"], tuple(state_dict["now"][0].shape)
        here = type(self.task).__name__, tuple(self.state.shape)
        if saved != here:
            raise ValueError(f"the saved env has task and state shape {saved}, not {here}")
        now, pool = (
            Start(*(tensor.to(self.device, copy=True) for tensor in state_dict[name]))
            for name in ("now", "pool")
        )
        taken, age = state_dict["taken"].to(self.device, copy=True), state_dict["pool_age"]
        generator = state_dict["generator"].cpu()
        if generator.shape == self._generator.get_state().shape:
            self._generator.set_state(generator)
        else:  # saved on another kind of device, whose stream this one cannot continue
            self._generator.manual_seed(zlib.crc32(generator.numpy().tobytes()))
        self._now, self._pool, self._taken, self._pool_age = now, pool, taken, age
        if self.render_mode:
            self._start_trails(~self._never)

    def _set_seed(self, seed: int | None) -> None:
        self.reseed(seed)

    def _start_trails(self, which: Tensor) -> None:
        states = self.state.cpu().numpy()
        for index in np.flatnonzero(which.cpu().numpy()):
            self._trails[int(index)] = Flight(states[index, None], False)

    def _extend_trails(self, success: Tensor) -> None:
        for index, state in enumerate(self.state.cpu().numpy()):
            states = np.vstack([self._trails[index].states, state])
            self._trails[index] = Flight(states, bool(success[index]))

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._never.device)

    def _renew_pool(self) -> None:
        size = max(_STARTS_PER_ENV * self.num_envs, _SMALLEST_POOL)
        self._pool = self.task.starts(self._uniform, size)
        self._taken = self._never.new_zeros((), dtype=torch.int64)
        self._pool_age = 0

    def _entries(self, is_init: Tensor, success: Tensor) -> Tensors:
        # TorchRL writes into what an env returns, so nothing kept here may be handed out.
        entries = {
            "observation": self._now.observation.clone(),
            "is_init": is_init.clone(),
            "success": success.clone(),
        }
        if self.task.has_forced_steps:
            entries["forced"] = self.task.forced(self._now.state).unsqueeze(1)
        return entries


def _restart(now: Start, pool: Start, taken: Tensor, which: Tensor) -> tuple[Start, Tensor]:
    """Give each env in `which` the next unused start, and return the new count of used ones."""
    counts = taken + which[:, 0].cumsum(0)
    rows = (counts - 1) % len(pool.state)
    fields = (
        torch.where(which.view(-1, *[1] * (field.ndim - 1)), fresh[rows], field)
        for field, fresh in zip(now, pool, strict=True)
    )
    return Start(*fields), counts[-1]


def _restart_on_cpu(now: Start, pool: Start, taken: Tensor, which: Tensor) -> tuple[Start, Tensor]:
    fields, chosen, used = [], which.numpy(), taken.numpy().copy()
    for field, fresh in zip(now, pool, strict=True):
        fields.append(torch.from_numpy(_with_rows(field.numpy(), fresh.numpy(), chosen, int(used))))
    used += np.count_nonzero(chosen)
    return Start(*fields), torch.from_numpy(used)


@compiled
def _with_rows(table: np.ndarray, fresh: np.ndarray, which: np.ndarray, used: int) -> np.ndarray:
    table = table.copy()
    for row in range(len(table)):
        if which[row, 0]:
            source, target = fresh[used % len(fresh)].flat, table[row].flat
            for k in range(table[row].size):
                target[k] = source[k]
            used += 1
    return table
