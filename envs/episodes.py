"""The running episodes of a fly env, and its random draws.

This is a plain object because setting an attribute on a TorchRL env costs as much as a small step.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .backend import FastPath, difference
from .latency import DelayLine
from .original import Original, original_of
from .task import Start, Step, Task

# Episode starts are drawn ahead, into a pool that is renewed at fixed intervals. A reset is then a
# copy, and the host never needs to know how many envs finished.
_STEPS_PER_POOL = 64
_SMALLEST_POOL = 64
_STATE_FORMAT = 1
_TRIAL_STEPS, _TRIAL_ENVS = 304, 32  # long enough to reach the time limits
_trials: dict[tuple[type, str], str | None] = {}

# The task whose `starts` may use parts of its kernel. It is set only as a step renews the pool, so
# that making an env compiles nothing, and a reseeded env has the very starts of a new one.
proved_task: ContextVar[Task | None] = ContextVar("proved_task", default=None)


class Episodes(FastPath):
    """`now` holds each env's state and observation. Its tensors are replaced, never changed."""

    # These also stand for what older pickles lack.
    frames = 0  # of training so far, which chooses the stage
    frames_per_step = 0  # if other envs fly the same training
    _stages: Sequence[tuple[int, Task]] = ()
    _delays: Mapping[str, float] = MappingProxyType({})
    _lines: Mapping[str, DelayLine] = MappingProxyType({})  # "senses" and "actions", where late

    def __init__(self, task: Task, count: int, device: torch.device) -> None:
        self._task, self._count, self._device = task, count, device
        self._stages = sorted(task.training_stages().items(), reverse=True)
        self._delays = {"senses": task.sensory_delay_seconds, "actions": task.motor_delay_seconds}
        self._no_noise = torch.zeros(count, 0, device=device)
        # The meta device has no generator of its own, and takes the CPU's.
        self._generator = torch.Generator("cpu" if device.type == "meta" else device)

    def seed(self, seed: int | None) -> None:
        if not (seed is None or (isinstance(seed, int | np.integer) and seed >= 0)):
            raise ValueError(f"seed must be a whole number of at least 0, not {seed!r}")
        # Mixing keeps this stream apart from torch's global one when both are given the same seed.
        self._generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))

    @property
    def task(self) -> Task:
        """The present stage."""
        return self._task

    def restart_all(self) -> None:
        self._change_stage()
        self.now = self._task.starts(self._uniform, self._count)
        self._renew_pool()
        rest = self.now.state.new_zeros(self._count, self._task.action_size)
        first = {"senses": self.now.observation, "actions": rest}
        self._lines = {
            name: DelayLine(seconds / self._task.step_seconds, first[name])
            for name, seconds in self._delays.items()
            if seconds
        }

    def restart(self, which: Tensor) -> None:
        """Give each env where `which` (`[envs, 1]`) is true the next unused start."""
        take = _take_in_numpy if which.is_cpu else _take_starts
        self.now, self._taken = take(self.now, self._pool, self._taken, which)
        for name, line in self._lines.items():
            line.refill(which, self.now.observation if name == "senses" else 0.0)

    def advance(self, action: Tensor) -> Step:
        task, state, noise = self._task, self.now.state, self._no_noise
        if size := task.noise_size:
            noise = torch.randn(self._count, size, generator=self._generator, device=self._device)
        if line := self._lines.get("actions"):
            if task.has_forced_steps:  # what is flagged as ignored must not arrive later
                action = torch.where(task.forced(state).unsqueeze(1), 0.0, action)
            action = line.push(action)
        has_kernel = state.is_cpu and type(task).step_compiled is not Task.step_compiled
        is_fast = has_kernel and self._kernel_serves(task)
        step = (task.step_compiled if is_fast else task.step)(state, action, noise)
        if line := self._lines.get("senses"):
            step = step._replace(observation=line.push(step.observation))
        self.now = Start(step.state, step.observation)
        self.frames += self.frames_per_step or self._count
        self._pool_age += 1
        if self._change_stage():
            step = step._replace(truncated=~step.terminated)
            self._renew_pool()
        elif self._pool_age == _STEPS_PER_POOL:
            context = copy_context()
            context.run(proved_task.set, task if is_fast else None)
            context.run(self._renew_pool)
        return step

    @contextmanager
    def counting_from_stage(self, steps: int) -> Iterator[None]:
        """For that many steps, `frames` starts at the stage's first, unless another falls due.

        All rollouts of a stage then look alike from Python, and one graph can serve them.
        """
        last = self.frames + steps * (self.frames_per_step or self._count)
        first = next((first for first, _ in self._stages if first <= last), 0)
        skipped = max(self.frames - first, 0)
        self.frames -= skipped
        try:
            yield
        finally:
            self.frames += skipped

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": _STATE_FORMAT,
            "task": type(self._task).__name__,
            "generator": self._generator.get_state(),
            "now": [tensor.clone() for tensor in self.now],
            "pool": [tensor.clone() for tensor in self._pool],
            "taken": self._taken.clone(),
            "pool_age": self._pool_age,
            "frames": self.frames,
            "late": {name: line.past.clone() for name, line in self._lines.items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if (version := saved.get("format")) != _STATE_FORMAT:
            raise ValueError(f"the saved env state has format {version!r}, not {_STATE_FORMAT}")
        theirs = saved["task"], tuple(saved["now"][0].shape)
        ours = type(self._task).__name__, tuple(self.now.state.shape)
        if theirs != ours:
            raise ValueError(f"the saved env has task and state shape {theirs}, not {ours}")
        late = saved.get("late", {})
        theirs = {name: len(past) for name, past in late.items()}
        if theirs != (ours := {name: len(line.past) for name, line in self._lines.items()}):
            raise ValueError(f"the saved env's delays span {theirs} steps, not {ours}")
        now, pool = ([x.to(self._device, copy=True) for x in saved[key]] for key in ("now", "pool"))
        taken, age = saved["taken"].to(self._device, copy=True), saved["pool_age"]
        generator = saved["generator"].cpu()
        if generator.shape == self._generator.get_state().shape:
            self._generator.set_state(generator)
        else:  # saved on another kind of device, whose stream this one cannot continue
            self.seed(zlib.crc32(generator.numpy().tobytes()))
        self.now, self._pool, self._taken, self._pool_age = Start(*now), Start(*pool), taken, age
        for name, line in self._lines.items():
            line.past = late[name].to(self._device, copy=True)
        self.frames = saved.get("frames", 0)
        self._change_stage()

    def _change_stage(self) -> bool:
        """Take up the stage that is due, and say whether it is another."""
        due = next((task for first, task in self._stages if first <= self.frames), self._task)
        if due is self._task:
            return False
        self._task = due
        for name in ("_original", "_fault"):  # its kernel must prove itself too
            vars(self).pop(name, None)
        return True

    @cached_property
    def _original(self) -> Original:
        return original_of(type(self._task))

    def _trial(self) -> str | None:
        if (key := (type(self._task), repr(self._task))) not in _trials:
            _trials[key] = _try_kernel(self._task)
        return _trials[key]

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._device)

    def _renew_pool(self) -> None:
        size = max(self._task.starts_per_env * self._count, _SMALLEST_POOL)
        self._pool = self._task.starts(self._uniform, size)
        self._taken = torch.zeros((), dtype=torch.int64, device=self._device)
        self._pool_age = 0


@torch.no_grad()
@torch.random.fork_rng([])
def _try_kernel(task: Task) -> str | None:
    """The kernel flies at random, and `step` repeats a sample of its steps, all at once."""
    random, shape = torch.Generator().manual_seed(0), (_TRIAL_STEPS, _TRIAL_ENVS)
    uniform = partial(torch.rand, generator=random)
    actions = (2.4 * uniform(*shape, task.action_size) - 1.2).clamp(-1.0, 1.0)
    noises = torch.randn(*shape, task.noise_size, generator=random)
    states, ended = [task.starts(lambda *size: uniform(size), _TRIAL_ENVS).state], []
    for action, noise in zip(actions, noises, strict=True):
        step = task.step_compiled(states[-1].clone(), action, noise)
        ended.append(step.terminated | step.truncated)
        states.append(torch.where(ended[-1].unsqueeze(1), states[0], step.state))
    # Endings are rare, so the sample has them all, and the steps before them.
    ends = torch.stack(ended)
    sample = ends | ends.roll(-1, 0) | (uniform(shape) < 0.04)
    inputs = [each[sample] for each in (torch.stack(states[:-1]), actions, noises)]
    plain, fast = task.step(*inputs), task.step_compiled(*inputs)
    # Where the model itself has blown up, there is nothing to agree on.
    sane = (plain.state.abs() < 1e9).flatten(1).all(1)
    groups = [(sane & rows).numpy() for rows in (sane, *plain[3:], *fast[3:])]
    return difference(Step._fields, plain, fast, groups)


def _take_starts(now: Start, pool: Start, taken: Tensor, which: Tensor) -> tuple[Start, Tensor]:
    """The envs after the restart, and the new count of used starts."""
    counts = taken + which[:, 0].cumsum(0)
    rows = (counts - 1) % len(pool.state)
    fields = (
        torch.where(which.view(-1, *[1] * (field.ndim - 1)), fresh[rows], field)
        for field, fresh in zip(now, pool, strict=True)
    )
    return Start(*fields), counts[-1]


def _take_in_numpy(now: Start, pool: Start, taken: Tensor, which: Tensor) -> tuple[Start, Tensor]:
    """The same in NumPy, whose calls cost less."""
    if not len(chosen := which.numpy().nonzero()[0]):
        return now, taken
    used = int(taken.item())
    rows, fields = np.arange(used, used + len(chosen)), [field.numpy().copy() for field in now]
    for field, fresh in zip(fields, pool, strict=True):
        field[chosen] = fresh.numpy().take(rows, 0, mode="wrap")
    return Start(*map(torch.from_numpy, fields)), torch.from_numpy(np.array(used + len(chosen)))
