"""Starts an agent from another run's shapes and masks: to fine-tune, or to train a mask again."""

import hashlib
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...agents.algorithms.agent import Agent
from ...agents.checks import checked
from ...agents.masks.allocation import keeping_fan_in
from ...agents.masks.apply import apply_masks, short_name
from ...agents.masks.weights import plain_name
from ...agents.networks.blueprint import check_outline
from ...agents.storage import read_state
from ...agents.surgery import resize_to
from ...agents.surgery.format_1 import read_as_format_1
from ..config.files import flatten, is_incidental
from . import folder as files
from .checkpoints import latest_first
from .initial import ROLES, by_plain_name, read_initial, shapes_of
from .policy_file import SINCE_FORMAT_1
from .pretrained import PREFIX

Weights = Literal["final", "initial", "random"]
_WIRING = (".edges", ".inputs", ".outputs")  # of layers that have no mask


class Start(NamedTuple):
    origin: dict[str, Any]  # for the new run's record
    built: dict[str, Any]  # the agent's shapes before it took the origin's


starts: Any = WeakIdKeyDictionary()  # by agent


@checked
def init_from(agent: Agent, run: files.StrPath, *, weights: Weights = "final") -> None:
    """Give a new agent the shapes and masks of a run's actor and critic, before it has a trainer.

    Args:
        run: A run's folder, for its latest checkpoint, or one of its checkpoints.
        weights: That checkpoint's, with its normalisers and return scale; the "initial" ones with
            which the run began, as they were; or the agent's own "random" ones, scaled up for the
            inputs that each unit loses.
    """
    if any(optimizer.state for optimizer in agent.optimizers):
        raise ValueError("this agent has trained already: init_from takes a new one")
    folder, (path, checkpoint) = origin_folder(run), _read_checkpoint(run)
    saved, initial = checkpoint["trainer"]["agent"], read_initial(folder, weights == "initial")
    if weights == "initial" and initial is None:
        raise ValueError(
            f"{folder} has no {files.INITIAL}, as runs began to keep their initial weights after "
            "version 0.1.0. Start from its final weights or from random ones"
        )
    # Without that file the first shapes are unknown, so any wider layer may be one of them.
    may_shrink = initial is None and bool(flatten(files.read_config(folder)).get("shrink.hidden"))
    wanted = {}
    for role in ROLES:
        model, final = getattr(agent, role), by_plain_name(saved[role])
        if saved.get("format", 1) == 1:
            read_as_format_1(model, final, agent.optimizers)
        built = initial["built"][role] if initial else None
        misfits = _misfits(model, final, built, may_shrink)
        wanted[role] = final
        if weights == "initial" and initial and not misfits:
            first = initial[role] | checkpoint.get("narrowed", {}).get(role, {})
            wanted[role], misfits = _ticket(model, first, final)
        elif weights == "random" and not misfits:
            misfits = _rewired(model, final)
        if misfits:
            raise ValueError(f"the {role} in {run} does not fit this one: {'; '.join(misfits)}")
        check_outline(model, saved.get("outlines", {}).get(role), role)

    built = shapes_of(agent)
    for role, state in wanted.items():
        (_take_masks if weights == "random" else _load)(getattr(agent, role), state, agent)
    if weights != "random" and agent.normalize_returns:  # the critic predicts in these units
        source = initial if weights == "initial" and initial else saved
        agent._returns.load_state_dict(source["returns"])
    starts[agent] = Start(_describe(folder, path, checkpoint, weights), built)


def origin_folder(run: files.StrPath) -> Path:
    path = Path(run).expanduser().absolute()
    if path.name.startswith(PREFIX) and not path.exists():
        raise ValueError(f"{path.name} is only a policy, with no checkpoint to start from")
    if path.is_file() and path.parent.name != files.CHECKPOINTS:
        raise ValueError(f"to start from a run, give its folder or a checkpoint in it, not {run}")
    files.read_record(folder := path.parent.parent if path.is_file() else path)
    return folder


def fresh_seed(seed: int, run: files.StrPath) -> int:
    """With the origin's own seed, random weights would be its initial ones."""
    digest = hashlib.sha256(str(seed).encode())
    for value in _read_checkpoint(run)[1]["trainer"]["agent"]["actor"].values():
        if isinstance(value, Tensor):
            digest.update(value.double().contiguous().numpy().tobytes())
    return int.from_bytes(digest.digest()[:7])


def _read_checkpoint(run: files.StrPath) -> tuple[Path, dict[str, Any]]:
    folder, problems = origin_folder(run), []
    given = Path(run).expanduser()
    for path in [given] if given.is_file() else latest_first(folder):
        try:
            state = read_state(path, "checkpoint")
        except ValueError as error:
            problems.append(str(error))
            continue
        for problem in problems:
            logging.getLogger("sparsefly").warning("%s. Starting from %s", problem, path.name)
        return path, state
    raise ValueError(problems[0] if problems else f"{folder} has no checkpoint to start from")


def _misfits(model: nn.Module, final: Mapping[str, Any], built: Any, may_shrink: bool) -> list[str]:
    """A layer fits at the shape that it ended with, or had before the run removed units."""
    own, found = by_plain_name(model.state_dict()), []
    for key in {**own, **final}:
        if key.endswith("_mask") or (key.endswith(SINCE_FORMAT_1) and key not in final):
            continue
        if key not in own or key not in final:
            found.append(f"{short_name(key)} is only {'here' if key in own else 'there'}")
    for key, parameter in model.named_parameters():
        here, key = list(parameter.shape), plain_name(key)
        there = list(final[key].shape) if key in final else here
        if here not in (there, built and built.get(key)) and not may_shrink:
            found.append(f"{short_name(key)} is {there} there and {here} here")
    return found


def _ticket(
    model: nn.Module, first: Mapping[str, Any], final: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The first values under the last masks, and the layers that have no first values."""
    state, lost = dict(final), []
    parameters = {plain_name(name) for name, _ in model.named_parameters()}
    for key, value in final.items():
        if not isinstance(value, Tensor) or key.endswith("_mask") or value.dtype is torch.bool:
            continue
        if key in first and first[key].shape == value.shape:
            state[key] = first[key]
        elif key in parameters:
            lost.append(f"{short_name(key)} was put in during training, so has no initial weights")
    return state, lost


def _rewired(model: nn.Module, final: Mapping[str, Any]) -> list[str]:
    """The layers whose own wiring has left them no random weight where the run has one."""
    found = []
    for key, own in by_plain_name(model.state_dict()).items():
        if key.endswith("_mask") and not own.all():
            other = final.get(key, torch.ones_like(own)).to(own)
            if other.shape != own.shape or (other > own).any():
                found.append(f"{short_name(key)} hides weights that are active there")
        elif key.endswith(_WIRING) and not own.cpu().equal(final[key]):
            found.append(f"{short_name(key)} is another wiring")
    return found


def _load(model: nn.Module, state: Mapping[str, Any], agent: Agent) -> None:
    own = by_plain_name(resize_to(model, state, optimizers=agent.optimizers).state_dict())
    state = {k: torch.ones_like(v) for k, v in own.items() if k.endswith("_mask")} | dict(state)
    for key in state:
        if (mask := state.get(f"{key}_mask")) is not None:
            state[key] = state[key] * mask.to(state[key].device)
    # `resize_to` renames them only if it sees that the names differ.
    names = {plain_name(key): key for key in model.state_dict()}
    model.load_state_dict({names.get(key, key): value for key, value in state.items()})


def _take_masks(model: nn.Module, final: Mapping[str, Any], agent: Agent) -> None:
    inputs = {name: math.prod(weight.shape[1:]) for name, weight in model.named_parameters()}
    unmasked = {key: value for key, value in final.items() if not key.endswith("_mask")}
    resize_to(model, unmasked, optimizers=agent.optimizers)
    masks = {}
    for name, weight in model.named_parameters():
        weight.data.mul_(math.sqrt(inputs[name] / math.prod(weight.shape[1:])))
        if (mask := final.get(f"{plain_name(name)}_mask")) is not None:
            masks[name] = mask
    if masks:
        with keeping_fan_in(model):
            apply_masks(model, masks)


def _describe(folder: Path, path: Path, checkpoint: Any, weights: str) -> dict[str, Any]:
    """`settings` is the same for origins that differ only in their seed."""
    record, config = files.read_record(folder), flatten(files.read_config(folder))
    config |= flatten(record.get("settings", {}), "used.")
    config |= {"init.run": record.get("origin", {}).get("settings")}
    config |= {"checkpoint": path.name if path.stem.isalpha() else checkpoint["trainer"]["frames"]}
    settings = sorted((k, repr(v)) for k, v in config.items() if not is_incidental(k))
    text = repr([pair for pair in settings if pair[0] != "seed"])
    return {
        "run": str(folder),
        "checkpoint": path.name,
        "frames": checkpoint["trainer"]["frames"],
        "weights": weights,
        "settings": hashlib.sha256(text.encode()).hexdigest()[:8],
        "mlflow_run_id": files.read_json(folder / files.MLFLOW_LINK).get("run_id"),
    }
