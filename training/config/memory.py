"""Refuses settings whose buffers can't fit, before any of them is allocated."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch

from ...agents.networks.cells import CELLS
from ...agents.networks.inputs import joined_shape
from ...agents.networks.specs import observation_entries
from ...envs.registry import MadeEnv

_FLOAT = 4
_SCALARS_A_FRAME = 6  # reward, log-probability, value, advantage, target and the flags
_COPIES_OF_WEIGHTS = 4  # the weights, their gradient and Adam's two moments
_MOST_EPISODES = 100_000
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def check_memory(needs: dict[str, int], example: MadeEnv) -> None:
    """`needs` gives the bytes for each purpose. `example` is the env, with any number of copies."""
    device = torch.device(example.device or "cpu")
    limit, holder = min(_limits(device))
    if (total := sum(needs.values())) > limit:
        largest = max(needs, key=needs.__getitem__)
        raise ValueError(
            f"these settings need at least {_size(total)} of memory, and {holder} "
            f"{_size(limit)}. Of that, {_size(needs[largest])} is for {largest}"
        )


def estimate_bytes(config: dict[str, Any], example: MadeEnv) -> dict[str, int]:
    """A lower bound, so that nothing which fits is refused."""
    agent, rows = config["agent"], example.batch_size.numel() // example.num_envs
    envs = config["env"]["num_envs"] * rows
    frames = envs if agent["algorithm"] == "online_ac" else max(config["frames_per_batch"], envs)
    networks = [config[part] for part in ("actor", "critic") if "hidden" in config[part]]
    weights = least_weights(config, example)
    widest = max(max(network["hidden"], default=0) for network in networks)
    stored = frames * _bytes_a_frame(example) * (1 + agent.get("lag", 0))
    return {
        "rollouts: lower frames_per_batch or env.num_envs": stored,
        "activations: lower frames_per_batch or the hidden widths": _FLOAT * frames * widest,
        "weights: lower actor.hidden or critic.hidden": _FLOAT * weights * _COPIES_OF_WEIGHTS,
        "queued gradients: lower agent.delay": _FLOAT * weights * agent["delay"],
    }


def least_weights(config: dict[str, Any], example: MadeEnv) -> int:
    parts = [config[part] for part in ("actor", "critic") if "hidden" in config[part]]
    return sum(_weights(example, network) for network in parts)


def check_evaluation(episodes: int | None, env: object) -> None:
    """On an env from `make_env`, all episodes run at once."""
    if episodes and isinstance(env, MadeEnv):
        check_memory(
            {"the evaluation: ask for fewer episodes": episodes * _bytes_a_frame(env)}, env
        )
    if episodes and episodes > _MOST_EPISODES:
        raise ValueError(f"an evaluation has at most {_MOST_EPISODES:,} episodes, not {episodes:,}")


def _limits(device: torch.device) -> Iterator[tuple[int, str]]:
    """Each bound on the memory, in bytes, with the words that lead up to it in a message."""
    if device.type == "cuda":
        yield torch.cuda.get_device_properties(device).total_memory, f"{device} has"
        return
    yield psutil.virtual_memory().total, f"{device} has"
    # A container or a cluster's job sees the whole machine's memory, but may use only its group's.
    for path in _cgroup_files():
        with suppress(OSError, ValueError):  # no such file, or "max"
            yield int(path.read_text()), "this container or job may use"
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        kinds = {"v": (psutil.RLIMIT_AS, used.vms), "d": (psutil.RLIMIT_DATA, used.data)}
        for flag, (kind, taken) in kinds.items():
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken, f"ulimit -{flag} leaves"


def _cgroup_files() -> Iterator[Path]:
    """Those of this process's group and of all above it, in versions 2 and 1."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    own = dict(line.split(":", 2)[1:] for line in lines)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = Path(own.get(controller, "").lstrip("/"))
        yield from (_CGROUPS / controller / each / name for each in (group, *group.parents))


def _bytes_a_frame(env: MadeEnv) -> int:
    """Observations come before and after the step."""
    seen, actions = (
        sum(
            spec.shape.numel() * spec.dtype.itemsize
            for spec in specs.values(True, True)
            if spec.dtype
        )
        for specs in (env.observation_spec, env.full_action_spec)
    )
    return (2 * seen + actions) // env.batch_size.numel() + _FLOAT * _SCALARS_A_FRAME


def _weights(env: MadeEnv, network: dict[str, Any]) -> int:
    keys, convolutions = network["in_keys"], network["convolutions"]
    entries = list(observation_entries(env, keys and list(map(str, keys))).values())
    is_convolved = convolutions != [] and any(each.height_axis is not None for each in entries)
    # What a body or the convolutions hand on is not known yet, and may be little.
    shape = (1,) if network["body"] or is_convolved else joined_shape(entries)
    channels, hidden = ([max(n, 0) for n in network[key]] for key in ("channels", "hidden"))
    total = sum(a * b for a, b in pairwise(channels))
    filters = [1, *(layer[0] for layer in convolutions or () if layer)]
    total += sum(a * b for a, b in pairwise(filters))
    total += sum(a * b for a, b in pairwise([*(channels[-1:] or [math.prod(shape)]), *hidden]))
    if (cell := CELLS.get(network["memory"])) and hidden:
        layers = network["memory_layers"]
        total += cell.gates * hidden[0] ** 2 * (layers * bool(cell.feedback) + layers - 1)
    return total


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
