"""The ranges among a search's overrides, and the config that a point in them stands for."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from hydra.errors import HydraException
from optuna import Trial

from ..config.files import Flat, flatten, is_incidental
from ..config.overrides import TRUST, requested, split_override
from ..config.presets import GROUPS
from ..config.resolve import Job, resolve_jobs
from ..config.unused import unused_keys
from ..config.values import parse_value
from .sweep import listed_values

_MOST_CHOICES = 1000
_START = r"(?:log|interval|range|choice|tag|int)\("
# A range, with brackets up to three deep; or quoted text, which holds none.
_IN_LIST = re.compile(rf"""'[^']*'|"[^"]*"|\b({_START}(?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))""")


@dataclass(frozen=True)
class Numbers:
    """From `low` to `high`, both included."""

    low: float
    high: float
    step: float | None = None
    is_log: bool = False
    is_whole: bool = False

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    def __str__(self) -> str:
        kind = f"{'log-' * self.is_log}uniform{' whole' * self.is_whole}"
        return f"{kind} from {self.low} to {self.high}" + f" by {self.step}" * bool(self.step)

    def suggest(self, trial: Trial, name: str) -> float:
        if self.is_whole:
            low, high, step = int(self.low), int(self.high), int(self.step or 1)
            return trial.suggest_int(name, low, high, step=step, log=self.is_log)
        return trial.suggest_float(name, self.low, self.high, step=self.step, log=self.is_log)


@dataclass(frozen=True)
class Choice:
    extremes: list[str]  # all of them, as typed

    def __str__(self) -> str:
        return f"one of {', '.join(self.extremes)}"

    def suggest(self, trial: Trial, name: str) -> str:
        return trial.suggest_categorical(name, self.extremes)  # pyright: ignore[reportReturnType]


class Space:
    """Refuses a key, an end of a range or a choice that `train` would refuse.

    A range is named after its key, or within a list as in `actor.hidden[0]`.
    """

    def __init__(self, overrides: Sequence[str]) -> None:
        self.ranges: dict[str, Numbers | Choice] = {}
        self._pieces: list[list[str]] = []  # of each override: text, a range's name, text...
        keys = [key for key, _ in map(split_override, overrides)]
        for key, text in map(split_override, overrides):
            self._pieces.append(pieces := self._read(key, text))
            if len(pieces) > 1 and (key in ("seed", "run_dir", TRUST) or is_incidental(key)):
                raise ValueError(f"{key} does not define an experiment, so give it one value")
            if len(pieces) > 1 and keys.count(key) > 1:
                raise ValueError(f"{key} has a range, so it can be given only once")
        if not self.ranges:
            raise ValueError(
                "there is nothing to search: give a key a range on the command line, as in "
                "'agent.learning_rate=log(1e-4,1e-2)'"
            )
        first = {name: each.extremes[0] for name, each in self.ranges.items()}
        points = {
            f"{name}={value}": first | {name: value}
            for name in sorted(self.ranges)
            for value in self.ranges[name].extremes
        }
        self._probes = [self.overrides(point) for point in points.values()]
        self.probes = dict(zip(points, resolve_jobs(self._probes), strict=True))
        """A job for each extreme of each range, with the other ranges at their first."""
        self.given = {key: None for probe in self._probes for key in requested(probe)}
        """The keys that the user has set, here or in a file."""
        self._fit_to_keys([flatten(job.config) for job in self.probes.values()])

    def suggest(self, trial: Trial) -> Flat:
        """A trial that already has a value keeps it."""
        return {name: each.suggest(trial, name) for name, each in self.ranges.items()}

    def overrides(self, point: Mapping[str, Any]) -> list[str]:
        return [
            "".join(_spelt(point[piece]) if i % 2 else piece for i, piece in enumerate(pieces))
            for pieces in self._pieces
        ]

    def job(self, point: Mapping[str, Any]) -> Job:
        """As in a sweep, a key need not have an effect on every job."""
        return resolve_jobs([self.overrides(point), *self._probes], is_quiet=True)[0]

    def _read(self, key: str, text: str) -> list[str]:
        calls = [call for call in _IN_LIST.finditer(text) if call[1] and text.startswith("[")]
        if not calls:
            if (found := _range(key, text)) is None:
                return [f"{key}={text}"]
            self.ranges[key] = found
            return [f"{key}=", key, ""]
        pieces, end = [], 0
        for call in calls:
            if (found := _range(key, call[1])) is not None:
                self.ranges[name := f"{key}[{len(pieces) // 2}]"] = found
                pieces += [text[end : call.start()], name]
                end = call.end()
        first, *rest = [*pieces, text[end:]]
        return [f"{key}={first}", *rest]

    def _fit_to_keys(self, flats: list[Flat]) -> None:
        unused = list(map(unused_keys, flats))
        for name, each in self.ranges.items():
            key = re.sub(r"\[\d+\]$", "", name)
            key = GROUPS.get(key, key)
            if all(key in needs for needs in unused):
                raise ValueError(f"{key} has no effect here, as it needs {unused[0][key]}")
            if not isinstance(each, Numbers) or each.is_whole:
                continue
            # The ends went in as floats, so they came out as whole numbers only if they had to.
            kinds = {type(leaf) for flat in flats for leaf in _leaves(flat.get(key))}
            if not kinds & {int, float} or kinds == {bool}:
                raise ValueError(f"{key} takes no number, so list its choices, as in {key}=a,b")
            if float not in kinds:
                if (each.step or 0) % 1:
                    raise ValueError(f"{key} takes whole numbers, so its step can't be {each.step}")
                self.ranges[name] = replace(each, is_whole=True)


def _range(key: str, text: str) -> Numbers | Choice | None:
    """Hydra's grammar for sweeps, with log(a,b) for its tag(log,interval(a,b))."""
    spelt_out = re.sub(r"^(int\()?log\((.*?)\)", r"\1tag(log,interval(\2))", text)
    try:
        sweep = parse_value(spelt_out).value()
    except HydraException:
        if re.match(rf"{_START}|\w*uniform\(", text):
            raise ValueError(
                f"{key}={text} is no range: write interval(low,high), log(low,high), "
                "range(start,stop,step) or choice(a,b)"
            ) from None
        sweep = None
    tags = getattr(sweep, "tags", set())
    if tags - ({"log"} if isinstance(sweep, IntervalSweep) else set()):
        raise ValueError(f"{key}={text}: the only tag is log, and it needs an interval")
    if not isinstance(sweep, IntervalSweep | RangeSweep):
        values = list(dict.fromkeys(listed_values(key, text, _MOST_CHOICES)))
        return None if values == [text] else Choice(values)
    low, high, step = _bounds(sweep)
    if not -math.inf < low < high < math.inf or (step is not None and not 0 < step < math.inf):
        raise ValueError(f"{key}={text} must rise from one finite number to another")
    if tags and low <= 0:
        raise ValueError(f"{key}={text} must start above 0, which has no logarithm")
    if step is not None:
        high = round(low + step * (math.ceil(round((high - low) / step, 9)) - 1), 12)
    is_whole = all(isinstance(each, int) for each in (low, high, step or 1))
    if not is_whole:
        low, high = float(low), float(high)
    return Numbers(low, high, step, bool(tags), is_whole)


def _bounds(sweep: IntervalSweep | RangeSweep) -> tuple[Any, Any, Any]:
    if isinstance(sweep, RangeSweep):
        return sweep.start, sweep.stop, sweep.step
    return sweep.start, sweep.end, None


def _spelt(value: Any) -> str:
    """Three steps of 0.1 come to 0.30000000000000004."""
    return repr(float(f"{value:.15g}")) if isinstance(value, float) else str(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield from (leaf for item in value for leaf in _leaves(item))
    else:
        yield value
