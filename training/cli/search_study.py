"""A search's folder: what defines it, Optuna's journal, and which process has which trial."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from ..config.files import Flat, flatten, is_incidental
from ..runs.folder import read_json, write_json
from .search_space import Space

FORMAT = 1
DEFINITION, JOURNAL, BEST = "search.json", "optuna.jsonl", "best.yaml"
REPORTS = 10  # a trial's scores so far, at equal shares of its frames
_NAME, _LOCKS = "search", ".locks"
_WARM_UP = 3  # the first report on which a trial can be pruned


@dataclass(frozen=True)
class Study:
    """Any number of processes may work on it. The system frees the locks of one that dies."""

    folder: Path
    space: Space
    metric: str
    pruner: str
    seed: int

    def begin(self) -> None:
        """Start the search, or make sure that the one in the folder is this one."""
        if not (path := self.folder / DEFINITION).exists() and any(self.folder.glob("[!.]*")):
            raise FileExistsError(f"{self.folder} holds other files: choose a new or empty run_dir")
        (self.folder / _LOCKS).mkdir(parents=True, exist_ok=True)
        with self.locked():
            wanted = self._definition()
            if path.exists():
                _check_unchanged(path, wanted, self.space.given)
            else:
                write_json(path, wanted)
            with self._lock(JOURNAL), (self.folder / JOURNAL).open("a+b") as file:
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)  # a crash may tear the last line
            optuna.create_study(
                storage=self._storage(), study_name=_NAME, direction="maximize", load_if_exists=True
            )

    def locked(self) -> FileLock:
        return self._lock("study")

    def trials(self) -> list[FrozenTrial]:
        return optuna.load_study(study_name=_NAME, storage=self._storage()).trials

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number}"

    @contextmanager
    def next_trial(self, budget: int) -> Iterator[optuna.Trial | None]:
        """One that was left unfinished, or else a new one if there are fewer than `budget`."""
        with self.locked():
            storage = self._storage()
            trials = storage.get_all_trials(study_id := storage.get_study_id_from_name(_NAME))
            unfinished = [each.number for each in trials if each.state == TrialState.RUNNING]
            number, lock = self._claim([*unfinished, *range(len(trials), budget)[:1]])
            if lock is None:
                trial = None
            else:
                study = self._seeded(storage, number)
                if number == len(trials):
                    trial = study.ask()
                else:
                    trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
                    trial = optuna.Trial(study, trial_id)
                self.space.suggest(trial)  # now, so that the next trial can keep away from it
        try:
            yield trial
        finally:
            if lock is not None:
                lock.release()

    def _claim(self, numbers: list[int]) -> tuple[int, FileLock | None]:
        for number in numbers:
            with suppress(Timeout):
                (lock := self._lock(str(number))).acquire(timeout=0)
                return number, lock
        return 0, None

    def _seeded(self, storage: JournalStorage, number: int) -> optuna.Study:
        """By trial, since with one seed every process and resumption would draw the same values."""
        seed = int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0])
        median = optuna.pruners.MedianPruner(n_warmup_steps=_WARM_UP)
        return optuna.load_study(
            study_name=_NAME,
            storage=storage,
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=median if self.pruner == "median" else optuna.pruners.NopPruner(),
        )

    def _storage(self) -> JournalStorage:
        """Optuna's own lock is a file, which outlives a killed process."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        lock: Any = self._lock(JOURNAL)
        try:
            return JournalStorage(JournalFileBackend(str(self.folder / JOURNAL), lock))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.folder / JOURNAL} is damaged: {error}") from None

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / _LOCKS / name)

    def _definition(self) -> dict[str, Any]:
        """Whole configs, since a file, a preset or a tuned setting can change as a key can."""
        ranges = {name: str(each) for name, each in self.space.ranges.items()}
        configs = {name: _defining(flatten(job.config)) for name, job in self.space.probes.items()}
        flags = {"--metric": self.metric, "--pruner": self.pruner}
        return {"format": FORMAT, "flags": flags, "ranges": ranges, "configs": configs}


def _defining(flat: Flat) -> Flat:
    """Evaluation is incidental to a run, but it is what a search goes by."""
    return {
        key: repr(value)  # JSON has no infinity, and only text as keys
        for key, value in flat.items()
        if key.startswith("eval_") or not (is_incidental(key) or key == "run_dir")
    }


def _check_unchanged(path: Path, wanted: dict[str, Any], given: Flat) -> None:
    if (stored := read_json(path)).get("format") != FORMAT:
        raise ValueError(f"{path} has format {stored.get('format')!r}, and this reads {FORMAT}")
    try:
        change = next(_changes(stored, wanted, given), None)
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is damaged") from None
    if change is not None:
        raise ValueError(
            f"{path.parent} holds another search: {change}. Their trials can't be compared, so "
            "give its own settings, or another run_dir"
        )


def _changes(stored: dict[str, Any], wanted: dict[str, Any], given: Flat) -> Iterator[str]:
    def between(old: Flat, new: Flat) -> Iterator[str]:
        for key in (key for key in old | new if old.get(key) != new.get(key)):
            yield f"{key} is {old.get(key, 'unset')} there, and {new.get(key, 'unset')} here"

    yield from between(stored["flags"], wanted["flags"])
    yield from between(stored["ranges"], wanted["ranges"])
    for name, config in wanted["configs"].items():
        old = stored["configs"][name]  # it lacks any key that a later release has added
        yield from between(old, {k: v for k, v in config.items() if k in old or k in given})
