"""Finds runs, gathers those that differ only in their seed, and names and orders the groups."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from ...envs.registry import BUILT_IN
from ..config.files import Flat, flatten, is_incidental
from ..config.resolve import saved_settings
from ..config.unused import has_weights_to_change, unused_keys
from ..runs.folder import RECORD, SUMMARY, read_config, read_json

_LONG_VALUE = 60
TASK_KEYS = ("env.name", "env.class", "env.id", "env.factory")
KINDS = (*TASK_KEYS, "agent.name", "agent.class")
_NAMING_KEYS = (*KINDS, "sparsity")


class Result(NamedTuple):
    folder: Path
    settings: Flat
    seed: Any
    scores: dict[str, float]  # the numbers in its summary
    idle: tuple[str, ...]  # the keys, and sections such as pruning.*, that had no effect on it


class Group(NamedTuple):
    settings: Flat
    runs: list[Result]
    baselines: tuple[tuple["Group", "Group"], ...] = ()  # its runs on each task, and their baseline

    def ignores(self, key: str) -> bool:
        return key in (idle := self.runs[0].idle) or f"{key.partition('.')[0]}.*" in idle

    @property
    def effective(self) -> Flat:
        return {key: value for key, value in self.settings.items() if not self.ignores(key)}


def finished_runs(folders: Sequence[Path]) -> Iterator[Result]:
    found = {}
    for folder in folders:
        if not (records := sorted(folder.rglob(RECORD), key=lambda path: rank(path.parts))):
            raise FileNotFoundError(f"{folder} holds no run")
        found |= {record.parent.resolve(): record.parent for record in records}
    for folder in found.values():
        try:
            config, summary = flatten(read_config(folder)), read_json(folder / SUMMARY)
            record = read_json(folder / RECORD)
            used, origin = flatten(record.get("settings", {})), record.get("origin")
        except (ValueError, OSError) as error:
            skip(folder, str(error))
            continue
        if (status := summary.get("status", "unfinished")) != "finished":
            skip(folder, f"its status is {status}")
            continue
        idle: tuple[str, ...] = ()
        with suppress(ValueError):  # made from Python, or on a task that is not registered here
            config = saved_settings(folder)
            idle = tuple(omit(unused_keys(config), ["sparsity"]))  # a ticket's is its origin's
            if not has_weights_to_change(config):  # every method is dense at a sparsity of 0
                idle += ("pruning.*", "critic.sparsity", "agent.name")
        settings = {k: v for k, v in config.items() if k != "seed" and not is_incidental(k)}
        if settings.get("env.name") in BUILT_IN:  # no images, so older runs pool with newer ones
            settings = {k: v for k, v in settings.items() if not k.endswith(".convolutions")}
        for key, value in used.items():  # what a config from Python may leave out, or misstate
            if settings.setdefault(key, value) != value:
                settings[f"{key} (used)"] = value
        if isinstance(origin, dict):  # runs pool if their origins do
            settings |= {"init.run": origin.get("settings"), "init.weights": origin.get("weights")}
        scores = {key: value for key, value in summary.items() if type(value) in (int, float)}
        yield Result(folder, settings, config.get("seed"), scores, idle)


def distinct_runs(
    results: Sequence[Result], by_effect: bool, is_preferred: Callable[[Result], bool]
) -> list[Result]:
    """One of each seed and settings. With `by_effect`, keys that had no effect set none apart."""
    seen, repeats = set(), set()
    for run in sorted(results, key=is_preferred, reverse=True):
        same = _told_by(run, by_effect), repr(run.seed)
        if run.seed is not None and same in seen:
            skip(run.folder, f"another run has the same settings and seed {run.seed}")
            repeats.add(run.folder)
        seen.add(same)
    return [run for run in results if run.folder not in repeats]


def group_runs(results: Iterable[Result], metric: str, by_effect: bool) -> list[Group]:
    """The runs that have `metric`."""
    groups: dict[str, Group] = {}
    for run in results:
        if metric in run.scores:
            groups.setdefault(_told_by(run, by_effect), Group(run.settings, [])).runs.append(run)
        else:
            skip(run.folder, f"it has no {metric}")
    return _without_origins(list(groups.values())) if by_effect else list(groups.values())


def _told_by(run: Result, by_effect: bool) -> str:
    return identity(Group(run.settings, [run]).effective if by_effect else run.settings)


def _without_origins(groups: list[Group]) -> list[Group]:
    """Tickets have an origin for each sparsity and task, which alone must not part them."""
    alike = [
        group._replace(settings=group.settings | {"init.run": "..."})
        if group.settings.get("init.run")
        else group
        for group in groups
    ]
    return alike if len({identity(group.effective) for group in alike}) == len(groups) else groups


def lines_along(key: str, groups: Sequence[Group]) -> list[tuple[Flat, list[Group]]]:
    """The settings of each line, and its groups in the order of `key`.

    A group also lies on the lines that differ from it only in keys that it ignores, as a dense
    one does on those of all pruning methods.
    """
    along, groups = {key}, _with_references(groups, key)
    if key in (*KINDS, "agent.algorithm", "pruning.method"):  # each choice brings its own settings
        given = [key, *TASK_KEYS * (key not in TASK_KEYS)]
        given += ["agent.algorithm"] * (not key.startswith("agent."))
        telling = telling_keys([g.effective | {key: g.settings[key]} for g in groups], given)
        along |= {each for group in groups for each in group.settings if each not in telling}
    configs = [omit(group.effective, along) for group in groups]

    def lies_on(index: int, line: Flat) -> bool:
        shared = {k: v for k, v in line.items() if not groups[index].ignores(k)}
        return identity(shared) == identity(configs[index])

    lines = {}
    for index, config in enumerate(configs):
        if not any(len(other) > len(config) and lies_on(index, other) for other in configs):
            points = [group for i, group in enumerate(groups) if lies_on(i, config)]
            points.sort(key=lambda group: rank(group.settings[key]))
            lines.setdefault(identity(config), (omit(groups[index].settings, along), points))
    return list(lines.values())


def _with_references(groups: Sequence[Group], key: str) -> list[Group]:
    """A setting that kept in step, as with critic.hidden=${actor.hidden}, is one setting again."""
    pairs = defaultdict(set)
    for group in groups:
        for other, value in group.settings.items():
            if other != key and value is not None:
                pairs[other].add((repr(value), repr(group.settings[key])))
    tied = [k for k, seen in pairs.items() if len(seen) > 1 and all(a == b for a, b in seen)]
    references = [{k: f"${{{key}}}" for k in tied if g.settings.get(k) is not None} for g in groups]
    return [g._replace(settings=g.settings | r) for g, r in zip(groups, references, strict=True)]


def differ(first: Flat, second: Flat) -> list[str]:
    return [key for key in first | second if identity(first, [key]) != identity(second, [key])]


def telling_keys(configs: Sequence[Flat], given: Sequence[str] = ()) -> list[str]:
    """Those `given`, and as few others as tell `configs` apart."""
    chosen = list(given)

    def count(keys: list[str]) -> int:
        return len({identity(config, keys) for config in configs})

    for key in dict.fromkeys([*_NAMING_KEYS, *(key for config in configs for key in config)]):
        if count([*chosen, key]) > count(chosen):
            chosen.append(key)
    return chosen


def untold_keys(groups: Sequence[Group], told: Collection[str | None]) -> list[str]:
    """Those beside `told` that had an effect on groups of one task, with different values."""
    values, omitted = defaultdict(set), [*filter(None, told), *KINDS, "agent.algorithm"]
    for group in groups:
        task = identity(group.settings, TASK_KEYS)
        for key, value in omit(group.effective, omitted).items():
            values[key, task].add(repr(value))
    return list(dict.fromkeys(key for (key, _), seen in values.items() if len(seen) > 1))


def named(configs: Sequence[Flat]) -> dict[str, int]:
    """A name for each of `configs`, with its index, in the order of their settings."""
    keys = telling_keys(configs)
    # Tasks and agents have no order of their own, so they keep that of their folders.
    kinds = [identity(config, KINDS) for config in configs]
    order = sorted(
        range(len(configs)),
        key=lambda i: (kinds.index(kinds[i]), *(rank(configs[i].get(key)) for key in keys)),
    )
    values = {key: [c[key] for c in configs if key in c] for key in keys or _NAMING_KEYS}
    labels = [
        spelt({k: brief(configs[i][k], values[k]) for k in values if k in configs[i]})
        for i in order
    ]
    return {
        f"{label} #{place}" if labels.count(label) > 1 else label or "(no settings)": index
        for place, (label, index) in enumerate(zip(labels, order, strict=True))
    }


def spelt(settings: Flat) -> str:
    return " ".join(re.sub(r"\.(name|class)$", "", k) + f"={v}" for k, v in settings.items())


def identity(settings: Flat, keys: Iterable[str] | None = None) -> str:
    """Equal for equal settings, or for those that agree on `keys`."""
    chosen = settings if keys is None else keys
    return repr([(key, settings[key]) for key in sorted(settings.keys() & set(chosen))])


def omit(settings: Flat, keys: Iterable[str]) -> Flat:
    return {key: value for key, value in settings.items() if key not in keys}


def brief(value: Any, values: list[Any]) -> Any:
    """Without the digits, or a long list's items, that are not needed to tell `values` apart."""
    if isinstance(value, float):
        others = [each for each in values if isinstance(each, float) and each != value]
        return value if f"{value:.4g}" in map("{:.4g}".format, others) else float(f"{value:.4g}")

    def items(whole: Any) -> Counter[str]:
        parts = whole if isinstance(whole, list) else re.split(r"(?<=\)), ", str(whole))
        return Counter(map(str, parts))

    own = items(value) - reduce(Counter.__and__, map(items, values))
    if own == items(value) or len(values) == 1 or max(len(str(v)) for v in values) <= _LONG_VALUE:
        return value
    return f"[{', '.join([*own.elements(), '...'])}]"


def rank(value: Any) -> tuple[int, Any]:
    """Orders values of any type. Numbers go by size, also within a list or a name."""
    if isinstance(value, int | float):
        return 1, value
    if isinstance(value, list | tuple):
        return 2, list(map(rank, value))
    parts = re.split(r"(\d+)", str(value))
    return 0 if value is None else 3, [int(p) if i % 2 else p for i, p in enumerate(parts)]


def skip(what: object, reason: str) -> None:
    print(f"Skipped {what}: {reason}", file=sys.stderr)
