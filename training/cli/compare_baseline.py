"""Pairs each group of runs with its baseline, and pools a method's groups over tasks."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from ..config.files import Flat
from ..config.overrides import split_override
from ..config.presets import GROUPS
from ..config.values import Typed
from .compare_groups import (
    TASK_KEYS,
    Group,
    differ,
    identity,
    named,
    omit,
    skip,
    spelt,
    telling_keys,
)

# Groups that differ in these are never one method, though each may be alone on its task.
_METHOD_KEYS = ("agent.name", "agent.class", "agent.algorithm", "sparsity", "pruning.method")


class _ByTask(tuple[Any, ...]):
    """A pooled group's setting, where its tasks disagree."""

    def __str__(self) -> str:
        return ",".join(map(str, self))


def known_key(flag: str, key: str, groups: Sequence[Group]) -> str:
    """`key` as the groups' settings spell it."""
    keys = {key for group in groups for key in group.settings}
    if known := next((each for each in (key, GROUPS.get(key)) if each in keys), None):
        return known
    close = [each for each in keys if each.endswith(f".{key}")] or get_close_matches(key, keys, 1)
    hint = f". Did you mean {' or '.join(sorted(close))}?" if close else ""
    raise ValueError(f"{flag} needs a setting that these runs may differ in, not {key!r}{hint}")


def scores_of(group: Group, metric: str) -> np.ndarray:
    return np.array([run.scores[metric] for run in group.runs], float)


def pool(groups: Sequence[Group], terms: Sequence[str], metric: str, x: str | None) -> list[Group]:
    """One group for each method that has run on every task. `terms` pick the baselines.

    Tuned settings differ from task to task, so a method is known by the keys that set it apart
    within a task.
    """
    wanted = {known_key("--baseline", k, groups): Typed(v) for k, v in map(split_override, terms)}
    candidates = [group for group in groups if _matches(group, wanted)]
    if not candidates:
        raise ValueError(f"no run has {' '.join(terms)}, so there is no baseline")
    names = {id(groups[i]): name for name, i in named([g.settings for g in groups]).items()}
    pairs = []
    for group in groups:
        task = _task(group, wanted)
        if beside := [each for each in candidates if _task(each, wanted) == task]:
            pairs.append((group, _nearest(group, beside, metric, names)))
        else:
            skip(names[id(group)], f"no run on its task has {' '.join(terms)}")

    # Each task stands under one key, so that only what varies within a task is chosen.
    configs = [group.effective | {"": _task(group, [*wanted, x])} for group, _ in pairs]
    given = ["", *_METHOD_KEYS, *wanted, *filter(None, [x])]
    keys, methods = telling_keys(configs, given)[1:], defaultdict(dict)
    for config, pair in zip(configs, pairs, strict=True):
        methods[identity(config, keys)][config[""]] = pair
    tasks, pooled = list(dict.fromkeys(config[""] for config in configs)), []
    for found in methods.values():
        if len(found) < len(tasks):
            name = " and ".join(names[id(group)] for group, _ in found.values())
            skip(name, f"it has runs on only {len(found)} of the {len(tasks)} tasks")
            continue
        parts = [found[task][0] for task in tasks]
        runs = [run for part in parts for run in part.runs]
        pooled.append(Group(_merged(parts), runs, tuple(found[task] for task in tasks)))
    if not pooled:
        raise ValueError("no method has runs on every task: compare fewer tasks at a time")
    return pooled


def _matches(group: Group, wanted: dict[str, Typed]) -> bool:
    readings = {key: (value.parsed(), value.unquoted()) for key, value in wanted.items()}
    return any(
        all(key in run.settings and run.settings[key] in readings[key] for key in readings)
        for run in group.runs
    )


def _task(group: Group, but: Collection[str | None]) -> str:
    keys = [key for key in group.effective if key.startswith("env.") and key not in but]
    return identity(omit(group.settings, ["env.num_envs"]), keys)


def _nearest(group: Group, candidates: list[Group], metric: str, names: dict[int, str]) -> Group:
    """The baseline that differs least, so that PPO is set against PPO, and TRPO against TRPO."""

    def distance(other: Group) -> tuple[bool, int]:
        keys = differ(group.effective, other.effective)
        return "agent.algorithm" in keys or "agent.class" in keys, len(keys)

    nearest, *others = sorted(candidates, key=distance)
    if others and distance(others[0]) == distance(nearest):
        raise ValueError(
            f"the baseline of {names[id(group)]} could be {names[id(nearest)]} or "
            f"{names[id(others[0])]}: choose with another --baseline KEY=VALUE"
        )
    if (mean := scores_of(nearest, metric).mean()) <= 0:
        task = spelt({key: nearest.settings[key] for key in TASK_KEYS if key in nearest.settings})
        raise ValueError(
            f"the baseline's mean {metric} is {mean:.4g}, and only a positive score has shares. "
            f"Choose another --metric, or leave out the runs on {task or 'that task'}"
        )
    return nearest


def _merged(parts: list[Group]) -> Flat:
    keys = dict.fromkeys(key for part in parts for key in part.settings)
    values = {key: _ByTask(part.settings.get(key) for part in parts) for key in keys}
    return {
        key: each[0] if len(set(map(repr, each))) == 1 else each for key, each in values.items()
    }
