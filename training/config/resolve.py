"""Resolves overrides into a complete, checked config."""

import logging
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...agents.connectome.reader import File
from ..runs.folder import MLFLOW_LINK, StrPath, read_config
from ..runs.origin import origin_folder
from .files import INCIDENTAL, OPEN_SECTIONS, Flat, as_read, flatten, is_incidental, nest, user_path
from .overrides import requested, split_override
from .presets import GROUPS, default_presets, is_complete, preset_settings, presets, tuned_settings
from .settings import USER_ENVS, Settings, all_variants, settings_for
from .trust import builds_actor, check_code, stored_run
from .unused import unused_keys
from .values import Typed, choice_of, convert

Config = dict[str, Any]

_ABBREVIATIONS = {"lr": "learning_rate"}
_SET_BY_US = {f"env.kwargs.{name}" for name in ("name", "id", "num_envs", "seed", "device")}
# What a saved config means by lacking a key: images were flattened, and masks ignored.
_BEFORE_THE_KEY = {"actor.convolutions": [], "critic.convolutions": [], "env.action_mask": False}


class Job(NamedTuple):
    config: Config
    notices: list[str]  # of keys that were set and have no effect


def resolve(overrides: Sequence[str]) -> Config:
    """Python's defaults, then the tuned settings, the presets, the user's YAML and `overrides`."""
    return resolve_jobs([overrides])[0].config


def resolve_jobs(jobs: Sequence[Sequence[str]], is_quiet: bool = False) -> list[Job]:
    """The jobs of a sweep, in which it is enough that a key has an effect on one job."""
    requests = [requested(overrides) for overrides in jobs]
    flats = [_resolved(asked) for asked in requests]
    for overrides, asked, flat in zip(jobs, requests, flats, strict=True):
        source = user_path(flat["resume"]) if flat["resume"] else _origin(asked)
        for folder in filter(None, (source, *map(stored_run, overrides))):
            check_code(flat, overrides, folder)
    unused = [unused_keys(flat) for flat in flats]
    everywhere, resolved, said = set(unused[0]).intersection(*unused), [], []
    for overrides, asked, flat, needs in zip(jobs, requests, flats, unused, strict=True):
        settings, notices = settings_for({name: flat[name] for name in all_variants()}), []
        for key in filter(needs.__contains__, asked):
            message = f"{key} has no effect here, as it needs {needs[key]}"
            if flat[key] == convert(key, settings[key].default, settings[key].kind):
                if not flat[key] or _is_whole(asked):
                    continue
            elif key in everywhere and not (_is_whole(asked) or flat["resume"]):
                lacks_widths = key.startswith("shrink.") and "shrink.hidden" not in asked
                lacks_memory = needs[key].startswith("a memory")
                if lacks_widths or (lacks_memory and _never_had_a_memory(key, overrides)):
                    raise ValueError(message)
            notices.append(message)
            said += [message] * (key in everywhere and not is_quiet)
        resolved.append(Job(nest(flat), notices))
    for notice in dict.fromkeys(said):
        logging.getLogger("sparsefly").warning(notice)
    return resolved


def _never_had_a_memory(key: str, overrides: Sequence[str]) -> bool:
    """Whether `key` is a memory's, and it was not a later override that took the memory away."""
    if not (memory := key.partition("_")[0]).endswith(".memory"):
        return False
    ordered = sorted(overrides, key=lambda each: split_override(each)[0] != "config")
    for count in range(1, len(ordered)):
        if key in (asked := requested(ordered[:count])):
            given = preset_settings("agent", _preset("agent", asked)) | asked
            if convert(memory, given.get(memory), str | None):
                return False
    return True


def _is_whole(asked: Flat) -> bool:
    """A saved or printed config spells out every key, and has to go on repeating its run."""
    return asked.keys() >= {*all_variants(), *GROUPS.values(), "critic.normalize"}


def _resolved(asked: Flat) -> Flat:
    if (folder := convert("resume", asked.get("resume"), str | None)) is not None:
        return _resumed(folder, asked)
    chosen: Flat = dict(_BEFORE_THE_KEY) if _is_whole(asked) else {}
    chosen |= (inherited := _inherited(asked))
    for group, key in GROUPS.items():
        if key not in inherited:
            chosen |= preset_settings(group, _preset(group, asked))
    # Which tuned sections apply follows from what the user and the presets have chosen.
    known = {key: value for key, value in asked.items() if not _refers(value)}
    tuned = tuned_settings(_complete(chosen, known))
    flat = _complete(tuned | chosen, asked)
    _check_together(flat)
    return flat


def _origin(asked: Flat) -> Path | None:
    """The run whose settings are the defaults."""
    run = asked.get("init.run")
    if _refers(run):  # such as runs/seed-${seed}
        known = {key: value for key, value in asked.items() if key != "init.run"}
        run = _looked_up("init.run", run, _resolved(known))
    run = convert("init.run", run, File | None)
    folder = None if run is None or _is_whole(asked) else origin_folder(run)
    return folder if folder and is_complete(read_config(folder)) else None


def _inherited(asked: Flat) -> Flat:
    """The origin's networks and seed, and its task and its agent unless others are named."""
    if (folder := _origin(asked)) is None:
        return {}
    sections = ["actor", "critic", "connectome", "seed"]
    if "env.name" not in asked:
        sections += ["env", "eval_episodes"]
    if not asked.keys() & {"agent.name", "agent.algorithm"}:
        sections += ["agent", "total_frames", "frames_per_batch", "eval_every"]
        sections += ["sparsity", "shrink", "redo"]
        sections += ["pruning.critic" if "pruning.method" in asked else "pruning"]
    left_out = ["actor.masks", "critic.masks", *["critic.sparsity"] * ("agent" not in sections)]
    return {
        key: value
        for key, value in saved_settings(folder).items()
        if {key, key.partition(".")[0]} & {*sections} and key not in left_out
    }


def saved_config(run_dir: StrPath | None, asked: Flat) -> Config:
    """The config of a run with some settings replaced, or the defaults if the task is another."""
    own = {} if run_dir is None else read_config(run_dir)
    task = own["env"]["name"] if is_complete(own) else None
    if run_dir is None or ("env.name" in asked and _preset("env", asked) != task):
        saved = {key: default_presets()[group] for group, key in GROUPS.items()}
        if builds_actor(stored := flatten(own)):  # the actor is built again from these
            saved |= {key: value for key, value in stored.items() if key.startswith("actor.")}
    else:
        saved = saved_settings(run_dir)
    flat = _complete(saved, asked)
    _check_together(flat)
    return nest(flat)


def _preset(group: str, asked: Flat) -> str:
    name = asked.get(GROUPS[group], default_presets()[group])
    names = all_variants()["env.name"] if group == "env" else presets(group)
    if group == "env" and name not in names and re.search(r"-v\d+$", str(name)):
        raise ValueError(f"unknown env {name!r}: for a Gymnasium task, write env=gym env.id={name}")
    return convert(group, name, choice_of(names))


def _complete(base: Flat, asked: Flat) -> Flat:
    """Every valid key. Keys that belong to other variants are dropped from `base` alone."""
    given = base | asked
    variants = {
        key: convert(key, given.get(key, names[0]), choice_of(names))
        for key, names in all_variants().items()
    }
    settings = settings_for(variants)
    kinds = {key: setting.kind for key, setting in settings.items()}
    kinds |= {key: kind for key in given if (kind := _open_kind(key, variants))}
    for key in asked:
        # YAML reads a section whose lines are all commented out as null.
        is_section = key in OPEN_SECTIONS or any(k.startswith(f"{key}.") for k in kinds)
        if key not in kinds and not (is_section and as_read(asked[key]) is None):
            raise ValueError(_unknown(key, variants, settings))
    given = {key: setting.default for key, setting in settings.items()} | given
    late = {key: value for key, value in asked.items() if key in kinds and _refers(value)}
    flat = {key: convert(key, given[key], kind) for key, kind in kinds.items() if key not in late}
    flat |= {key: convert(key, _looked_up(key, late[key], flat), kinds[key]) for key in late}
    return {key: flat[key] for key in kinds}


def _open_kind(key: str, variants: dict[str, str]) -> Any:
    kwargs, tags = (f"{section}." for section in OPEN_SECTIONS)
    if key.startswith(tags):
        return str
    return Any if key.startswith(kwargs) and variants["env.name"] in USER_ENVS else None


def _refers(value: Any) -> bool:
    text = value.text if isinstance(value, Typed) else value
    return isinstance(text, str) and "${" in text


def _looked_up(key: str, value: Any, flat: Flat) -> Any:
    """Fill in references such as `${seed}`. The values that they bring are not searched again."""
    text = value.unquoted() if isinstance(value, Typed) else value
    others = {name: other for name, other in flat.items() if not _refers(other)}
    try:
        holder: Any = OmegaConf.create(nest(others) | {"_value": text})
        return OmegaConf.to_container(holder, resolve=True)["_value"]  # pyright: ignore
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{key}: {cause}. For the characters themselves, write \\${{") from None


def _unknown(key: str, variants: dict[str, str], settings: Settings) -> str:
    section, _, name = key.rpartition(".")
    message = f"unknown key {key!r}"
    if places := list(_variants_with(key, variants)):
        message = f"{key} applies only with {' or '.join(places)}"
    elif variants["env.name"] in USER_ENVS and section == "env":
        taker = "Gymnasium" if variants["env.name"] == "gym" else "the factory"
        message += f". To pass it to {taker}, write env.kwargs.{name}"
    else:
        name = _ABBREVIATIONS.get(name, name)
        moved = [known for known in settings if known.rpartition(".")[2] == name]
        close = moved or get_close_matches(f"{section}.{name}".lstrip("."), settings, 1, 0.7)
        message += f". Did you mean {' or '.join(close)}?" if close else ""
    section = key.partition(".")[0]
    opened = [f"{each}.*" for each in OPEN_SECTIONS if _open_kind(f"{each}.", variants)]
    beside = [known for known in (*settings, *opened) if known.startswith(f"{section}.")]
    tops = dict.fromkeys(re.sub(r"\..*", ".*", known) for known in settings)
    return f"{message}\nValid keys: {', '.join(beside or tops)}"


def _variants_with(key: str, variants: dict[str, str]) -> Iterator[str]:
    for selector, names in all_variants().items():
        for name in names:
            other = variants | {selector: name}
            if key in settings_for(other) or _open_kind(key, other):
                yield f"{selector.removesuffix('.name')}={name}"


def _check_together(flat: Flat) -> None:
    user_path(flat["run_dir"] or "")
    if flat["env.name"] == "gym" and not flat["env.id"]:
        raise ValueError("env=gym needs a task, such as env.id=CartPole-v1")
    if flat["env.name"] == "custom" and not flat["env.factory"]:
        raise ValueError("env=custom needs a function or class, such as env.factory=my_maze:Maze")
    if flat["env.name"] == "gym" and (taken := flat.keys() & _SET_BY_US):
        raise ValueError(f"{min(taken)} can't be passed on, as sparsefly sets it itself")
    starts_sparse = flat["sparsity"] and flat["pruning.method"] != "gradual"
    if starts_sparse and not flat["init.run"] and flat["actor.kind"] == "connectome":
        raise ValueError("a connectome sets the sparsity. To prune it, add pruning.method=gradual")


def saved_settings(run_dir: StrPath) -> Flat:
    """Keys that are newer than the run have values that keep it as it was."""
    if not is_complete(saved := read_config(run_dir)):
        raise ValueError(
            f"the run in {run_dir} was made from Python, and its config doesn't say how to build "
            "it. Resume it with Run(resume=True); to evaluate it, name the task with env="
        )
    return _complete(_BEFORE_THE_KEY | flatten(saved), {})


def _resumed(folder: str, asked: Flat) -> Flat:
    saved, path = saved_settings(folder), user_path(folder)
    if (path / MLFLOW_LINK).exists():
        saved["tracking.uri"] = None  # the run has noted its store, with an absolute path
    flat = _complete(saved, asked)
    if flat["run_dir"] and user_path(flat["run_dir"]).resolve() != path.resolve():
        raise ValueError("a run resumes in its own folder: leave out run_dir, or copy the folder")
    for key in asked:
        is_free = key in ("total_frames", "run_dir", "resume") or is_incidental(key)
        if flat.get(key) != saved.get(key) and not is_free:
            raise ValueError(
                f"{key} is {saved.get(key)!r} in {folder}, and {flat[key]!r} would make it another "
                f"experiment. A resumed run may change total_frames, {', '.join(INCIDENTAL)}"
            )
    _check_together(flat)
    return flat | {"run_dir": folder}
