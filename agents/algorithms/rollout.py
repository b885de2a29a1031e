"""A rollout as plain time-major tensors, and how actors and critics are run on it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution, Independent
from torchrl.modules import set_recurrent_mode

from ..networks.modules import LOG_PROB_KEY, VALUE_KEY, Actor, Critic
from ..networks.recurrent import State

Steps = dict[Any, Tensor]
"""Tensors of shape [time, env, ...]. A built-in network's first state is [1, env, ...].

Beside the networks' inputs there are `action`, `log_prob`, `reward`, `terminated`, `done`, `keep`
(0.0 where an episode starts) and `weight` (0.0 where the env ignored the action). Estimating
advantages adds `advantage` and `target`.
"""

_EPISODE_IDS = ("collector", "traj_ids")


class Choices(NamedTuple):
    """What a policy objective needs, laid out like the batch shape of the actor's distribution."""

    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    weight: Tensor


def is_built_in(module: nn.Module) -> bool:
    """Whether its network may be run directly. A subclass may compute something else."""
    return type(module) in (Actor, Critic)


def is_recurrent(module: Any) -> bool:
    return "is_init" in module.in_keys


def next_key(key: Any) -> tuple[str, ...]:
    return ("next", *key) if isinstance(key, tuple) else ("next", key)


def state_keys(module: Any) -> list[Any]:
    """The inputs that a recurrent module also writes for its next step."""
    return [key for key in module.in_keys if next_key(key) in module.out_keys]


def read_steps(batch: TensorDictBase, actor: Any, critic: Any) -> Steps:
    """Copy what an update needs from a collector's batch, whose last axis is time."""
    length, axes = batch.shape[-1], batch.ndim

    def read(key: Any, first_only: bool = False) -> Tensor:
        value = batch[key]
        value = value.reshape(-1, length, *value.shape[axes:]).transpose(0, 1)
        return (value[:1] if first_only else value).clone(memory_format=torch.contiguous_format)

    def flag(key: Any) -> Tensor:
        return read(key).view(length, -1)

    present = set(batch.keys(include_nested=True, leaves_only=True))
    states = set(actor.network.state_shapes) if is_built_in(actor) else set()
    steps: Steps = {
        key: read(key, first_only=key in states)
        for key in dict.fromkeys([*actor.in_keys, *critic.in_keys, "action"])
        if key in present
    }
    for key in critic.in_keys:
        if next_key(key) in present:
            steps[next_key(key)] = read(next_key(key))
    steps["reward"] = flag(("next", "reward"))
    steps["done"], steps["terminated"] = flag(("next", "done")), flag(("next", "terminated"))
    starts = steps["done"].roll(1, 0)
    starts[0] = flag("is_init")[0] if "is_init" in present else False
    if ("collector", "mask") in present:
        raise ValueError("the batch is padded: collect it with split_trajs=False")
    if _EPISODE_IDS in present:
        ids = flag(_EPISODE_IDS)
        # Only on the CPU, since a GPU would have to wait for the answer.
        if ids.is_cpu and ((ids[1:] != ids[:-1]) & ~starts[1:]).any():
            raise ValueError(
                "the batch changes episode with no `done` between. Its last axis must be time: "
                "don't flatten it, and collect it with cat_results='stack'"
            )
    dtype = next(actor.parameters()).dtype
    steps["keep"] = (~starts).to(dtype)
    forced = flag("forced") if "forced" in present else torch.zeros_like(starts)
    steps["weight"] = (~forced).to(dtype)
    log_prob_key = (getattr(actor, "log_prob_keys", None) or [LOG_PROB_KEY])[0]
    if log_prob_key in present:
        steps["log_prob"] = read(log_prob_key).view(*starts.shape, -1).sum(-1)
    else:
        with torch.no_grad():
            steps["log_prob"] = log_probabilities(actor, steps)
    return steps


def minibatches(steps: Steps, size: int | None, whole_sequences: bool) -> Iterator[Steps]:
    """One shuffled pass, in near-equal parts of about `size` frames, by default a quarter."""
    frames = steps["done"].numel()
    if not whole_sequences:
        steps = as_one_step(steps)
    order, ends = shuffled(steps["done"].shape[1], frames, size, steps["done"].device)
    for chosen in order.tensor_split(ends[:-1]):
        yield select(steps, chosen)


def shuffled(
    columns: int, frames: int, size: int | None, device: torch.device
) -> tuple[Tensor, list[int]]:
    """A random order of the columns that hold those frames, and where each minibatch ends."""
    count = min(max(round(frames / (size or -(-frames // 4))), 1), columns)
    least, longer = divmod(columns, count)
    ends = [part * least + min(part, longer) for part in range(1, count + 1)]
    return torch.randperm(columns, device=device), ends


def as_one_step(steps: Steps) -> Steps:
    """Every frame as an env of its own, for networks that have no use for a first state."""
    length = len(steps["done"])
    return {key: v.flatten(0, 1).unsqueeze(0) for key, v in steps.items() if len(v) == length}


def select(steps: Steps, columns: Tensor) -> Steps:
    return {
        key: value[0].index_select(0, columns).unsqueeze(0)  # much the faster of the two
        if len(value) == 1
        else value.index_select(1, columns)
        for key, value in steps.items()
    }


def network_inputs(module: Any, steps: Steps) -> tuple[Tensor, State, Tensor]:
    """The arguments for the network of a built-in actor or critic."""
    prefix = "critic_" if isinstance(module, Critic) else ""
    state = {key: steps[prefix + key][0] for key in module.network.state_shapes}
    return steps["observation"], state, steps["keep"]


def distribution(actor: Any, steps: Steps) -> Distribution:
    """The actor's present distribution over the steps, through autograd."""
    if is_built_in(actor):
        return actor.family.distribution(actor.network(*network_inputs(actor, steps))[0])
    inputs = _tensordict(actor, steps)
    with set_recurrent_mode(is_recurrent(actor)):
        result = actor.get_dist(inputs)
    extra_axes = len(result.batch_shape) - inputs.ndim
    return Independent(result, extra_axes, validate_args=False) if extra_axes else result


def choices(actor: Any, steps: Steps) -> Choices:
    arrange, _ = _layout(actor, steps)
    return Choices(*(arrange(steps[key]) for key in Choices._fields))


def log_probabilities(actor: Any, steps: Steps) -> Tensor:
    """Of the actions taken, under the actor as it is now: [time, env]."""
    arrange, restore = _layout(actor, steps)
    return restore(distribution(actor, steps).log_prob(arrange(steps["action"])))


def values(critic: Any, steps: Steps) -> Tensor:
    """The critic's present outputs, through autograd: [time, env]."""
    if is_built_in(critic):
        return critic.network(*network_inputs(critic, steps))[0].squeeze(-1)
    inputs = _tensordict(critic, steps)
    with set_recurrent_mode(is_recurrent(critic)):
        return _layout(critic, steps)[1](critic(inputs)[VALUE_KEY].reshape(inputs.shape))


def weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp(min=1)


Rearrange = Callable[[Tensor], Tensor]


def _layout(module: Any, steps: Steps) -> tuple[Rearrange, Rearrange]:
    """To the batch axes that the module takes, and back. TorchRL's sequences are [env, time]."""
    if is_built_in(module):
        return (lambda x: x), (lambda x: x)
    if is_recurrent(module):
        return (lambda x: x.transpose(0, 1)), (lambda x: x.transpose(0, 1))
    return (lambda x: x.flatten(0, 1)), (lambda x: x.unflatten(0, steps["done"].shape))


def _tensordict(module: Any, steps: Steps) -> TensorDict:
    arrange, _ = _layout(module, steps)
    inputs = {key: arrange(steps[key]) for key in module.in_keys if key in steps}
    return TensorDict(inputs, arrange(steps["done"]).shape)
