"""A collector's batch as algorithms read it, and its minibatches.

A rollout is a TensorDict [env, time] in TorchRL's format. It always holds `is_init`, and the
actor's sample as `action` with its `action_log_prob`, whatever the actor calls them. Estimating
advantages adds `advantage`, `state_value` and `value_target`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from ..networks import adapter
from ..networks.modules import LOG_PROB_KEY

_FLAGS = ("is_init", ("next", "reward"), ("next", "done"), ("next", "terminated"))


@torch.inference_mode(False)
@torch.no_grad()
def read_rollout(batch: TensorDictBase, actor: Any) -> TensorDictBase:
    """The batch's last axis is time. The batch is left unchanged, and may share its tensors."""
    if ("collector", "mask") in batch:
        raise ValueError("the batch is padded: collect it with split_trajs=False")
    # Each step's next state is as large as all else together, and is the following step's state.
    unwanted = {"value_target", *map(adapter.next_key, adapter.state_keys(actor))}
    shape = torch.Size((batch.numel() // batch.shape[-1], batch.shape[-1]))
    rollout = _by_env(batch, shape, unwanted)
    first, done = rollout.get("is_init", None), rollout["next", "done"][:, :-1]
    first = done.new_zeros(len(done), 1, 1) if first is None else first[:, :1].to(done.dtype)
    ids = rollout.get(("collector", "traj_ids"), None)
    # Only on the CPU, since a GPU would have to wait for the answer.
    if ids is not None and ids.is_cpu and _skips_done(ids.numpy(), done.numpy()):
        raise ValueError(
            "the batch changes episode with no `done` between. Its last axis must be time: "
            "don't flatten it, and collect it with cat_results='stack'"
        )
    rollout["is_init"] = torch.cat([first, done], 1)
    if (mask_key := getattr(getattr(actor, "head", None), "mask_key", None)) is not None:
        actor.head.check_mask(rollout[mask_key].flatten(2))
    rollout[LOG_PROB_KEY] = adapter.collected_log_prob(actor, rollout)
    keys = getattr(actor, "dist_sample_keys", None) or ["action"]
    if [*keys] == ["action"] and "action" in rollout:
        return rollout
    action = adapter.action_of(actor, rollout)
    return rollout if any(key[0] == "action" for key in keys) else rollout.set("action", action)


def _by_env(steps: Any, shape: torch.Size, unwanted: Any, path: tuple[str, ...] = ()) -> Any:
    """The tensors of `steps`, outside any graph and with those batch axes."""
    entries, axes = {}, steps.ndim
    for name in steps.keys():  # noqa: SIM118
        if (key := (*path, name) if path else name) in unwanted:
            continue
        try:
            value = steps[name] if type(steps) is TensorDict else steps.get(name)
        except RuntimeError:  # an entry that is ragged is left out
            continue
        if isinstance(value, Tensor):
            value = value.detach() if value.requires_grad else value
            value = value.clone() if value.is_inference() else value
            wanted = (*shape, 1) if key in _FLAGS else (*shape, *value.shape[axes:])
            entries[name] = value if value.shape == wanted else value.reshape(wanted)
        elif is_tensor_collection(value) and not is_non_tensor(value):
            part = value if value.ndim == axes else _with_axes(value, axes)
            if not (part := _by_env(part, shape, unwanted, (*path, name))).is_empty():
                entries[name] = part
    return TensorDict._new_unsafe(entries, shape, nested=False)


def _with_axes(part: Any, axes: int) -> Any:
    """A group, such as several agents' entries, may have more batch axes than its batch."""
    return TensorDict(dict(part.items(True, True)), part.shape[:axes])


def _skips_done(ids: np.ndarray, done: np.ndarray) -> bool:
    return bool(np.count_nonzero((ids[:, 1:] != ids[:, :-1]) > done[..., 0]))


def policy_weight(steps: TensorDictBase) -> Tensor:
    """Each step's share in a policy's loss: 0 where the env ignored the action, else 1."""
    ones, forced = torch.ones_like(steps[LOG_PROB_KEY]), steps.get("forced", None)
    return ones if forced is None else ones * ~forced.view_as(ones)


def weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp(min=1)


def minibatches(
    rollout: TensorDictBase, size: int | None, whole_sequences: bool
) -> Iterator[TensorDictBase]:
    """One shuffled pass, in near-equal parts of about `size` frames, by default a quarter."""
    rows = rollout if whole_sequences else rollout.reshape(-1)
    order, ends = shuffled(rollout, size, whole_sequences)
    for chosen in order.tensor_split(ends[:-1]):
        yield take(rows, chosen)


def shuffled(
    rollout: TensorDictBase, size: int | None, whole_sequences: bool
) -> tuple[Tensor, list[int]]:
    """A random order of the envs or of the frames, and where each minibatch ends."""
    (envs, length), ends = rollout.shape, minibatch_ends(rollout, size, whole_sequences)
    order = torch.randperm(ends[-1], device=rollout["is_init"].device)
    # Frames are drawn in order of time, so that a stored run goes on with the same minibatches.
    by_time = torch.arange(envs * length, device=order.device).view(envs, length).T.flatten()
    return order if whole_sequences else by_time.index_select(0, order), ends


def minibatch_ends(rollout: TensorDictBase, size: int | None, whole_sequences: bool) -> list[int]:
    frames = rollout.numel()
    rows = len(rollout) if whole_sequences else frames
    count = min(max(round(frames / (size or -(-frames // 4))), 1), rows)
    least, longer = divmod(rows, count)
    return [part * least + min(part, longer) for part in range(1, count + 1)]


def take(steps: TensorDictBase, rows: Tensor) -> TensorDictBase:
    """`steps[rows]`, several times as fast."""
    shape = (len(rows), *steps.shape[1:])
    return steps.apply(lambda x: x.index_select(0, rows), batch_size=shape)  # pyright: ignore[reportReturnType]


def from_format_1(steps: Mapping[Any, Tensor]) -> TensorDictBase:
    """Format 1 held a lagging rollout as [time, env], with only the first recurrent state."""
    steps, (length, envs) = dict(steps), steps["done"].shape
    flags = {("next", key): steps.pop(key) for key in ("reward", "done", "terminated")}
    flags |= {"is_init": steps.pop("keep") == 0, "forced": steps.pop("weight") == 0}
    steps[LOG_PROB_KEY] = steps.pop("log_prob")
    steps |= {key: flag.unsqueeze(-1) for key, flag in flags.items()}
    by_env = {k: v.expand(length, *v.shape[1:]).transpose(0, 1) for k, v in steps.items()}
    return TensorDict({key: value.contiguous() for key, value in by_env.items()}, [envs, length])
