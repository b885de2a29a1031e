"""Records a trainer's work in a folder and in MLflow, and resumes it."""

import logging
import math
import time
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Self, cast

from pydantic import Field
from torchrl.envs import EnvBase

from ...agents.checks import Count, Natural, checked
from ...agents.masks.census import count_weights
from ...agents.networks.blueprint import describe_actor
from ...agents.schedules import crosses
from ...envs.registry import MadeEnv
from ..config.memory import check_evaluation
from ..config.presets import is_complete
from ..evaluation import Evaluation, keeping_global_generators
from ..stats import Stats, as_number
from ..tracking.destination import DEFAULT_EXPERIMENT, chosen
from ..tracking.tracker import Tracker, resolve_uri, without_passwords
from ..trainer import Trainer
from . import folder as files
from .checkpoints import Checkpoints
from .curves import areas
from .description import describe_trainer
from .origin import starts
from .provenance import provenance
from .signals import HeldSignals

_Name = Annotated[str, Field(pattern=r"\S", description="a name")]
_log = logging.getLogger("sparsefly")


class Run:
    """Keeps the metrics, checkpoints, policy, pictures and summary of `trainer` in `run_dir`.

    Args:
        config: Plain nested data, saved as config.yaml and logged as parameters. By default,
            the settings that can be read from the trainer.
        tracking: An MLflow URI; True for `MLFLOW_TRACKING_URI`, else ./mlflow.db; or False.
        experiment: MLflow's. Left out or None, MLflow's environment variables may name it.
        resume: Whether to load the folder's latest checkpoint into `trainer` and go on from it.
        checkpoint_seconds: The time between checkpoints. There is also one at each end of the run.
        keep_checkpoints: How many of the latest stay, beside the best.
        eval_episodes: For each evaluation, by default the task's own number. 0 skips the final one.
        eval_every: The frames between evaluations during training, on envs of their own. They are
            logged as `eval/return` and `eval/success`, and choose the best checkpoint.
    """

    @checked
    def __init__(
        self,
        trainer: Trainer,
        run_dir: files.StrPath,
        *,
        config: Mapping[str, Any] | None = None,
        tracking: bool | str = True,
        experiment: _Name | None = DEFAULT_EXPERIMENT,
        tags: Mapping[str, Any] | None = None,
        resume: bool = False,
        checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0,
        keep_checkpoints: Count = 3,
        eval_episodes: Natural | None = None,
        eval_every: Natural | None = None,
    ) -> None:
        self.path = Path(run_dir).expanduser().absolute()
        self.summary: dict[str, Any] = {}
        """The contents of summary.json, once the run has ended."""
        self._trainer, self._eval_episodes = trainer, eval_episodes
        check_evaluation(eval_episodes, trainer.env)
        self._eval_every = eval_every
        if eval_every and isinstance(trainer.env, EnvBase) and not isinstance(trainer.env, MadeEnv):
            raise ValueError(
                "eval_every needs envs of its own, and can't copy this one. Give the trainer an "
                "env from make_env, or a function that builds one"
            )
        self._config = None if config is None else files.config_text(config)
        self._is_described = is_complete(config or {})
        self._checkpoints = Checkpoints(self.path, keep_checkpoints, bool(eval_every))
        self._checkpoint_seconds, self._signals = checkpoint_seconds, HeldSignals()
        self._recent_episodes, self._recent_returns = 0, 0.0
        self._row: dict[str, Any] | None = None  # of the latest iteration
        self._unamended: tuple[Stats, int] | None = None  # with where its row starts in the file
        self._is_used = self._is_open = self._in_with = False
        with ExitStack() as held:
            held.enter_context(files.claim(self.path, resume))
            self._is_new = not resume or files.saved_nothing(self.path)
            if resume:
                self._record = files.read_record(self.path)
            else:
                self._record = {"format": files.FORMAT, "experiment": None, "tags": {}}
                self._record |= provenance()
                for stale in (files.CONFIG, files.MLFLOW_LINK):  # of a start that failed
                    (self.path / stale).unlink(missing_ok=True)
            self._start = starts.get(trainer.agent)
            if self._is_new and self._start is not None:
                self._record["origin"] = self._start.origin
            self._record["experiment"] = chosen(experiment) or self._record["experiment"]
            self._record["tags"] |= {str(key): str(value) for key, value in (tags or {}).items()}
            self._notices: list[str] = self._record.get("notices", [])  # for the summary
            uri, self._tracker = resolve_uri(tracking, self.path), None
            self.tracking_uri = uri and without_passwords(uri)
            if uri is not None:
                self._tracker = Tracker(uri, self.path, self._record["experiment"])
                held.callback(self._tracker.close)
            if not self._is_new:
                self._row = self._checkpoints.restore(trainer)
                if trainer.total_frames is None:  # which older checkpoints lack
                    total = files.read_config(self.path).get("total_frames")
                    trainer.total_frames = total if type(total) in (int, float) else None
            held.callback(self._signals.release)
            self._release = weakref.finalize(self, held.pop_all().close)

    def iterate(self, total_frames: int | float) -> Iterator[Stats]:
        """`Trainer.iterate`, recorded. However the loop ends, the run is saved and closed.

        Figures that the loop body puts in `stats.metrics` are recorded with the rest.
        Ctrl-C and SIGTERM wait for the iteration to end and be saved, and then raise
        KeyboardInterrupt and SystemExit.
        """
        if self._is_used or not self._release.alive:
            raise ValueError("a Run iterates once: to go on, make another with resume=True")
        self._loop = cast(Generator[Stats, None, None], self._trainer.iterate(total_frames))
        if (done := self._trainer.frames) >= total_frames + self._trainer.frames_per_iteration:
            raise ValueError(
                f"total_frames={total_frames:,.0f} counts from the run's start, and {done:,} "
                "frames are done already"
            )
        self._note_settings(total_frames)
        self._is_used, self._total = True, total_frames
        return self._iterate()

    def __enter__(self) -> Self:
        """A loop can't tell an exception in its body from a `break`, but a `with` block can."""
        self._in_with = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._in_with = False
        self._end("stopped", error)

    def _note_settings(self, total_frames: float) -> None:
        """So that runs with other settings are told apart, whatever `config` leaves out."""
        earlier = self._record.get("settings")
        if self._is_described or not (self._is_new or earlier):
            return
        settings = describe_trainer(self._trainer, total_frames)
        if earlier and not self._is_new:  # training has changed the networks since
            settings |= {part: earlier[part] for part in ("actor", "critic")}
        is_given = (self.path / files.CONFIG).exists() and files.read_config(self.path) != earlier
        if self._config is None and not is_given:
            self._config = files.config_text(settings)
        self._record["settings"] = settings

    def _iterate(self) -> Iterator[Stats]:
        try:
            self._begin()
            for count, stats in enumerate(self._loop):
                if count == 0:  # each stage has now been served once
                    trainer = self._trainer
                    _log.info("Backend: %s on %s", trainer.backend, trainer.agent.device)
                self._record_iteration(stats)
                yield stats
                self._amend_row()
                if self._signals.received or not self._is_open:
                    break
                if time.monotonic() - self._saved_at >= self._checkpoint_seconds:
                    self._save()
        except GeneratorExit:
            if not self._in_with:
                self._end("stopped", None)
            raise
        except BaseException as error:
            self._end("failed", error)
            raise
        self._end("finished", None)

    def _begin(self) -> None:
        self._signals.hold()
        self._checkpoints.tidy()
        files.remove_partial_files(self.path)
        if self._notices:
            self._record["notices"] = list(dict.fromkeys(self._notices))
        files.write_json(self.path / files.RECORD, self._record)
        self._is_open = True
        if self._config is not None:
            files.write_atomically(self.path / files.CONFIG, self._config.encode())
        for stale in (files.SUMMARY, files.CURVE, files.FLIGHTS, files.MASKS):
            (self.path / stale).unlink(missing_ok=True)
        if self._is_new:
            self._checkpoints.initial.save(self._trainer.agent, self._start and self._start.built)
        files.rewind_metrics(self.path, self._trainer.frames, self._row)
        if self._tracker is not None:
            self._tracker.start(beside_training=True)
        self._save()

    def _record_iteration(self, stats: Stats) -> None:
        trainer, score = self._trainer, None
        before, is_last = stats.frames - trainer.frames_per_iteration, stats.frames >= self._total
        try:
            if self._eval_every and (is_last or crosses(self._eval_every, before, stats.frames)):
                with keeping_global_generators():
                    evaluation = trainer.evaluate(episodes=self._eval_episodes or None)
                score = stats.metrics["eval/return"] = evaluation.mean_return
                if evaluation.success_rate is not None:
                    stats.metrics["eval/success"] = evaluation.success_rate
        finally:
            self._write_row(stats)
        if score is not None:  # now, as the loop body may change the actor
            self._checkpoints.save_if_best(trainer, score, self._row)

    def _write_row(self, stats: Stats) -> None:
        row = {key: value for key, value in vars(stats).items() if key not in ("metrics", "notes")}
        notes = {"notes": stats.notes} if stats.notes else {}
        self._row = row = row | stats.metrics | notes | {"timestamp": time.time()}
        self._recent_episodes += stats.episodes
        self._recent_returns += stats.episodes * (stats.episode_return or 0.0)
        self._unamended = stats, files.append_metrics(self.path, row)

    def _amend_row(self) -> None:
        """Write the last row again if the loop body has added to its figures."""
        if self._unamended is None or (row := self._row) is None:
            return
        (stats, start), self._unamended = self._unamended, None
        added = {}
        for name, value in ((str(k), v) for k, v in stats.metrics.items()):
            if name in row and row[name] is value:
                continue
            if name in (*vars(stats), "timestamp"):
                self._leave_out(name, "the run itself logs that name")
                continue
            try:
                added[name] = value if value is None else as_number(name, value)
            except ValueError:
                self._leave_out(name, "it is not one number")
        if added:
            self._row = row | added
            files.append_metrics(self.path, self._row, start)

    def _leave_out(self, name: str, reason: str) -> None:
        if (notice := f"stats.metrics[{name!r}] is not recorded, as {reason}") not in self._notices:
            self._notices.append(notice)
            _log.warning(notice)

    def _save(self) -> None:
        score = self._recent_returns / self._recent_episodes if self._recent_episodes else None
        self._checkpoints.save(self._trainer, None if self._eval_every else score, self._row)
        self._recent_episodes, self._recent_returns, self._saved_at = 0, 0.0, time.monotonic()

    def _end(self, status: str, error: BaseException | None) -> None:
        """Save, score and close. `error` is what ended the loop, and the caller raises it."""
        if not self._is_open:
            self._release()
            return
        self._is_open, fault, evaluation = False, None, None
        # Ctrl-C also reaches a collector's workers, whose death is then no failure.
        if self._signals.received or isinstance(error, KeyboardInterrupt | SystemExit):
            status, error = "killed", None
        try:
            self._loop.close()
            try:
                self._amend_row()
            finally:
                if self._trainer.can_save:
                    self._save()
            if error is None and status != "killed" and self._eval_episodes != 0:
                evaluation = self._trainer.evaluate(episodes=self._eval_episodes)
            self._draw(evaluation)
        except Exception as caught:
            fault = caught
        except BaseException:  # a second signal
            status = "killed"
            raise
        finally:
            try:
                self._summarise(status, error or fault, evaluation)
            except OSError as caught:
                fault = fault or caught
            finally:
                self._release()
        if fault is None:
            self._signals.deliver()
        elif error is None:
            raise fault
        elif str(fault) != str(error):
            _log.warning("The run was not saved in full: %s", fault)

    def _draw(self, evaluation: Evaluation | None) -> None:
        from .plots import draw_run  # Matplotlib is slow to import

        draw_run(self.path, self._trainer.agent, self._trainer.env, evaluation)

    def _summarise(
        self, status: str, error: BaseException | None, evaluation: Evaluation | None
    ) -> None:
        trainer = self._trainer
        actor, critic = map(count_weights, (trainer.agent.actor, trainer.agent.critic))
        self.summary = {
            "status": status if error is None else "failed",
            "error": None if error is None else _describe(error),
            "backend": trainer.backend,
            "backend_notes": trainer.backend_notes,
            "device": str(trainer.agent.device),
            "frames": trainer.frames,
            "seconds": trainer.seconds,
            "frames_per_second": trainer.frames / (trainer.seconds or math.inf),
            "eval_return": evaluation and evaluation.mean_return,
            "eval_success": evaluation and evaluation.success_rate,
            "eval_episodes": evaluation and len(evaluation.returns),
            "eval_cut_short": evaluation and evaluation.cut_short,
            **areas((row for row, _ in files.scan_metrics(self.path)), trainer.frames),
            "actor_sparsity": actor.sparsity,
            "actor_active_weights": actor.active,
            "critic_sparsity": critic.sparsity,
            "critic_active_weights": critic.active,
            **{f"{name}_flops": flops for name, flops in trainer.flops.items()},
            "origin": self._record.get("origin"),
            "warnings": [*dict.fromkeys(self._notices), *trainer.warnings],
            "standalone_policy": describe_actor(trainer.agent.actor) is not None,
        } | files.mlflow_entries({})
        files.write_json(self.path / files.SUMMARY, self.summary)
        if self._tracker is not None and (problem := self._tracker.close()):
            _log.warning("%s. To send the rest later, resume the run", problem)
        self.summary = files.link_summary(self.path)


def _describe(error: BaseException) -> str:
    return "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
