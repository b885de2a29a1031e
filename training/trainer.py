"""The training loop: collect, update, change the topology, report."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from ..agents import seam
from ..agents.algorithms.agent import Agent, Metrics
from ..agents.backends import Backend
from ..agents.backends.threads import Governor
from ..agents.checks import Count, Natural, Positive, checked
from ..agents.schedules import Importance, Schedule, UnitPruning
from ..collectors import make_collector
from ..collectors.base import find_shortcut
from ..envs import backend as env_backend
from ..envs.base import BatchedEnv
from ..envs.fly import FlyEnv
from ..envs.registry import MadeEnv
from . import on_device
from .diagnostics import Diagnostics, is_due
from .episodes import EpisodeTracker, Finished, check_finite, env_name, out_of_reach
from .evaluation import Evaluation, evaluate, keeping_generators
from .stats import Stats, merged
from .topology import MaskWatch, change_topology, describe_topology

_RATIO_TOLERANCE = 0.02  # a tenth of PPO's usual clip, and above half precision's rounding


class Trainer:
    """Trains `agent` on `env`, which is an env or a function that builds one.

    Args:
        frames_per_batch: Frames for each iteration, over all envs.
        collector: "fast", "sync", "multi_sync" or "ray", the last two with `workers` processes.
        ray_address: The cluster for "ray". Without one, it starts a Ray on this machine.
        worker_timeout: The seconds after which a worker counts as hung. See `make_collector`.
        schedules: Applied in order after each update.
        backend: With "auto", compiled code serves wherever it gives what the plain code does.
            "eager" is the plain code alone.
        diagnostics_every: The frames between measurements of density, dormant units and rank,
            which the first and the last iteration also get. By default a twentieth of training,
            and at least 100,000. 0 leaves them out.
    """

    @checked
    def __init__(
        self,
        agent: Agent,
        env: EnvBase | Callable[[], EnvBase],
        *,
        frames_per_batch: Count = 8192,
        collector: str = "fast",
        workers: int = 2,
        ray_address: str | None = None,
        worker_timeout: Positive | None = None,
        schedules: Sequence[Schedule] = (),
        backend: Literal["auto", "eager"] = "auto",
        diagnostics_every: Natural | None = None,
    ) -> None:
        self.agent, self.env, self.schedules = agent, env, tuple(schedules)
        self.frames, self.iteration, self.seconds = 0, 0, 0.0
        self.total_frames: float | None = None
        """That of the latest iteration."""
        self.collection = {"frames_per_batch": frames_per_batch, "collector": collector}
        """The settings that bear on what is collected."""
        if collector in ("multi_sync", "ray"):
            self.collection["workers"] = workers
        self._backend, self._governing = Backend(backend == "eager", agent.device), nullcontext
        if agent.device.type == "cpu" and "workers" not in self.collection:  # they'd seem a load
            is_ours = isinstance(env, BatchedEnv)  # another env may need torch's threads
            self._governing = Governor(agent.parameters() if is_ours else None).governing
        with serving(self._backend):
            for schedule in self.schedules:
                schedule.prepare(agent)
        self._masks = MaskWatch(agent, self.schedules)
        self._diagnostics, self._diagnostics_every = Diagnostics(agent), diagnostics_every
        self._updates = 1
        if agent.steps_per_update is not None:
            if not isinstance(env, EnvBase):
                raise ValueError(f"{type(agent).__name__} needs the env itself, not a function")
            frames = agent.steps_per_update * env.batch_size.numel()
            self._updates, frames_per_batch = -(-frames_per_batch // frames), frames
        self._new_collector = partial(
            make_collector,
            env,
            frames_per_batch=frames_per_batch,
            kind=collector,
            workers=workers,
            ray_address=ray_address,
            worker_timeout=worker_timeout,
            worker_context=partial(serving, Backend(self._backend.is_eager)),
        )
        with serving(self._backend):
            self._start_collecting()
            if collector in ("multi_sync", "ray"):
                find_shortcut.get()(agent.actor, None)  # workers choose alike, and this is reported
        self.frames_per_iteration = frames_per_batch * self._updates
        self._unreported = describe_topology(agent)
        self._phase = "between"  # iterations; or, if an error cut one short, what it was doing

    @property
    def backend(self) -> str:
        """What has served so far: "eager", "numba" or "cuda", with "+eager" if only in part."""
        return self._backend.name(self.agent.device)

    @property
    def backend_notes(self) -> list[str]:
        """For each stage that was not served by its fastest form, the reason."""
        return list(self._backend.notes)

    @property
    def warnings(self) -> list[str]:
        """What is amiss with the networks, such as an action that no observation reaches."""
        return self._masks.warnings

    @property
    def flops(self) -> dict[str, float | None]:
        """Of training so far, and of each network's pass over one frame. Active weights count."""
        (known := self._diagnostics).recount(self.agent)
        inference = {"actor_inference": known.actor.flops, "critic_inference": known.critic.flops}
        return {"training": known.training_flops, **inference}

    def iterate(self, total_frames: int | float) -> Iterator[Stats]:
        """Train until `total_frames` have been collected in all, rounded up to a whole batch.

        The loop body runs between an update and the next rollout, where it may evaluate, change
        masks or remove units. Workers stop when the loop ends.
        """
        if isinstance(total_frames, bool) or not 1 <= total_frames < math.inf:
            raise ValueError(f"total_frames must be at least 1, not {total_frames!r}")
        self._check_schedules_can_end(total_frames)
        return self._iterate(total_frames)

    def evaluate(self, *, episodes: int | None = None, seed: int = 0) -> Evaluation:
        """Score the actor as it is now. See `sparsefly.training.evaluate`.

        An env that is neither from `make_env` nor given as a function has to be used itself, and
        its training episodes then restart.
        """
        with serving(self._backend), self._governing():
            if isinstance(self.env, MadeEnv):
                return evaluate(self.agent.actor, self.env, episodes=episodes, seed=seed)
            with keeping_generators():
                return self._evaluate_other_env(episodes, seed)

    def _evaluate_other_env(self, episodes: int | None, seed: int) -> Evaluation:
        if isinstance(self.env, EnvBase):
            result = evaluate(self.agent.actor, self.env, episodes=episodes, seed=seed)
            self.env.set_seed(seed + 1 + self.iteration)
            self._start_collecting()
            return result
        env = self.env()
        try:
            return evaluate(self.agent.actor, env, episodes=episodes, seed=seed)
        finally:
            env.close()

    def remove_units(
        self, hidden: Sequence[int], *, by: Importance = "activation", critic: bool = False
    ) -> None:
        """Shrink the hidden layers to the widths in `hidden`. The least important units go."""
        schedule = UnitPruning(hidden, by=by, critic=critic)
        schedule.prepare(self.agent)
        with serving(self._backend):
            self._change(partial(schedule.apply, self.agent, 1.0, 1.0))

    @property
    def can_save(self) -> bool:
        """False after an error that left the weights or the saved episodes half changed."""
        if self._phase == "collecting":
            return not self._collector.state_dict()
        return self._phase == "between"

    def state_dict(self) -> dict[str, Any]:
        """All that a new trainer of the same settings needs in order to go on from here."""
        device = self.agent.device
        return {
            "frames": self.frames,
            "total_frames": self.total_frames,
            "iteration": self.iteration,
            "seconds": self.seconds,
            "flops": self._diagnostics.training_flops,
            "agent": self.agent.state_dict(),
            "collector": self._collector.state_dict(),
            "episodes": self._episodes.state_dict(),
            "unreported": dict(self._unreported),
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with serving(self._backend):
            self.agent.load_state_dict(state["agent"])
            self._collector.load_state_dict(state["collector"])
        self._episodes.load_state_dict(state["episodes"])
        self.frames, self.iteration = state["frames"], state["iteration"]
        self.seconds, self._unreported = state["seconds"], dict(state["unreported"])
        self.total_frames, self._phase = state.get("total_frames"), "between"
        if self.frames or "flops" in state:
            self._diagnostics.training_flops = state.get("flops")
        torch.set_rng_state(state["random"])
        if state["cuda_random"] is not None and self.agent.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda_random"], self.agent.device)

    def _check_schedules_can_end(self, total_frames: float) -> None:
        """A smaller total moves training on by a leap, which may pass a schedule's last turn."""
        old = self.total_frames
        if old is None or total_frames >= old or self.frames >= old:
            return
        was, now = math.nextafter(self.frames / old, 1), self.frames / total_frames
        for schedule in self.schedules:
            if schedule.is_due(was, 1.0) and not (now < 1 and schedule.is_due(now, 1.0)):
                raise ValueError(
                    f"{self.frames:,} of {old:,.0f} frames are done, and with total_frames="
                    f"{total_frames:,.0f}, {type(schedule).__name__} would be past its end without "
                    "having finished. Choose more frames, or start a new run"
                )

    def _iterate(self, total_frames: float) -> Iterator[Stats]:
        try:
            while self.frames < total_frames:
                with serving(self._backend), self._governing():
                    stats = self._iteration(total_frames)
                yield stats
        finally:
            self._collector.close()

    def _iteration(self, total_frames: float) -> Stats:
        started, before = time.perf_counter(), self.frames / total_frames
        self.total_frames, first_frame = total_frames, self.frames
        finished, reports, collecting = Finished(), [], 0.0
        self.agent.hold_still()
        for _ in range(self._updates):
            mark = time.perf_counter()
            batch = self._collect()
            collecting += time.perf_counter() - mark
            if not reports and self.iteration.bit_count() <= 1:  # ever more rarely
                self._check_ratios(batch)
                self._masks.caution(out_of_reach(batch, self.env, self._actor))
            totals = self._episodes.add(batch)
            reports.append(self._learn(batch, self.frames / total_frames))
            finished = finished.plus(Finished(*totals.get()))
            self.frames += batch.numel()
        self._diagnostics.add_updates(self.agent, batch, reports)  # pyright: ignore[reportPossiblyUnboundVariable]
        now = min(self.frames / total_frames, 1.0)
        for schedule in self.schedules:
            if schedule.is_due(before, now):
                self._change(partial(schedule.apply, self.agent, before, now))
        self._phase = "between"
        actor, critic = self._diagnostics.actor.total, self._diagnostics.critic.total
        if actor.sparsity or critic.sparsity:
            self._masks.check_sparsity()

        metrics, notes = merged(reports)
        if (flops := self._diagnostics.training_flops) is not None:
            metrics["flops/training"] = flops
        if is_due(self._diagnostics_every, first_frame, self.frames, total_frames):
            metrics |= self._diagnostics.measure(self.agent)
        seconds = time.perf_counter() - started
        metrics |= {"time/collect": collecting, "time/update": seconds - collecting}
        metrics, self._unreported = metrics | self._unreported, {}
        self.iteration, self.seconds = self.iteration + 1, self.seconds + seconds
        means = [total / finished.episodes if finished.episodes else None for total in finished[1:]]
        has_success = ("next", "success") in batch and getattr(self.env, "defines_success", True)  # pyright: ignore[reportPossiblyUnboundVariable]
        return Stats(
            iteration=self.iteration,
            frames=self.frames,
            seconds=self.seconds,
            frames_per_second=self.frames_per_iteration / seconds,
            episodes=int(finished.episodes),
            episode_return=means[0],
            episode_length=means[1],
            success=means[2] if has_success else None,
            actor_sparsity=actor.sparsity,
            actor_active_weights=actor.active,
            critic_sparsity=critic.sparsity,
            critic_active_weights=critic.active,
            metrics=metrics,
            notes=notes,
        )

    def _start_collecting(self) -> None:
        self._actor, self._episodes = self.agent.actor, EpisodeTracker()
        self._collector = self._new_collector(self._actor)
        if self._collector.slow_because:
            self._backend.report("rollout", self._collector.slow_because)

    def _collect(self) -> TensorDictBase:
        if self.agent.actor is not self._actor:  # the loop body has put another in its place
            self._collector.close()
            self._start_collecting()
        if isinstance(self.env, FlyEnv):  # new workers take up its curriculum from here
            self.env.frames = self.frames
        self._phase = "collecting"
        try:
            batch = on_device.collect(self._collector, self._backend)
        except Exception as error:
            name = env_name(self.env)
            error.add_note(f"while collecting from {name}, after {self.frames:,} frames")
            raise
        if not on_device.can_check_late(self.agent, self.env, self._backend):
            check_finite(batch, env_name(self.env), self.frames, self._actor.out_keys)
        self._phase = "learning"
        return batch

    def _learn(self, batch: TensorDictBase, progress: float) -> Metrics:
        if not on_device.can_check_late(self.agent, self.env, self._backend):
            return self.agent.update(batch, progress)
        self._masks.look_ahead()
        with on_device.checking_late(batch, env_name(self.env), self.frames, self._actor.out_keys):
            return self.agent.update(batch, progress)

    def _check_ratios(self, batch: TensorDictBase) -> None:
        """A fault that shows only later gets a warning, so that a long run is not lost to it."""
        if not (error := self.agent.ratio_error(batch)) > _RATIO_TOLERANCE:
            return
        message = (
            f"the actor does not repeat the probabilities with which it acted: its log ratios "
            f"start {error:.2g} from 0. It must be a fixed function of its in_keys, with no noise "
            "of its own (F.dropout), no batch statistics, and any memory under ('next', key)"
        )
        if not self.iteration:
            raise ValueError(message)
        logging.getLogger("sparsefly").warning("At iteration %d, %s", self.iteration, message)

    def _change(self, change: Callable[[], Any]) -> None:
        self._diagnostics.recount(self.agent)
        before = self._diagnostics.actor.total
        metrics, work = change_topology(self.agent, self._collector, change)
        self._unreported |= metrics
        self._diagnostics.add_change(self.agent, work)
        after = self._diagnostics.actor.total
        if after.total < before.total and after.sparsity < before.sparsity - 0.01:
            self._masks.caution(
                "removing units has lowered the actor's sparsity, as their weights were mostly "
                "masked ones. To end at a given sparsity, shrink before gradual pruning ends"
            )
        self._masks.check_paths()


@contextmanager
def serving(backend: Backend) -> Iterator[None]:
    """Gives agents, envs and collectors one backend, as none of them knows the others."""
    with (
        _holding(env_backend.active, backend),
        _holding(find_shortcut, partial(backend.serve, "acting", lambda *_: None)),
        seam.using(backend),
    ):
        yield


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
