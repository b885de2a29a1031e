"""Passes an actor's recurrent state from step to step in an env that has no primer for it.

TorchRL moves an entry out of `next` only if the env's specs list it, but leaves other root entries
in place. So the actor also writes its next state at the root, under private names, which
collectors drop from their batches.
"""

from collections.abc import Collection

from tensordict import TensorDictBase

_EPISODE = "_relayed_episode"
_COLLECTOR_EPISODE = ("collector", "traj_ids")


def relay_keys(keys: Collection[str]) -> list[str]:
    """What relaying the state under `keys` may write."""
    return [*keys, *map(_relayed, keys), _EPISODE] if keys else []


def receive(tensordict: TensorDictBase, keys: Collection[str]) -> bool:
    """Put any relayed state in its place. Returns whether the next state needs relaying."""
    if not keys or "next" in tensordict:  # a step that was already taken holds its own state
        return False
    if not all(_relayed(key) in tensordict for key in keys):
        return not any(key in tensordict for key in keys)
    starts = tensordict.get("is_init", None)
    if starts is None and _EPISODE in tensordict and _COLLECTOR_EPISODE in tensordict:
        starts = tensordict[_EPISODE] != tensordict[_COLLECTOR_EPISODE]
    for key in keys:
        state = tensordict[_relayed(key)]
        if starts is not None:
            state = (state.reshape(starts.numel(), -1) * ~starts.reshape(-1, 1)).view(state.shape)
        tensordict.set(key, state)
    return True


def send(tensordict: TensorDictBase, keys: Collection[str]) -> None:
    for key in keys:
        tensordict.set(_relayed(key), tensordict["next", key].clone())
    if _COLLECTOR_EPISODE in tensordict:
        tensordict.set(_EPISODE, tensordict[_COLLECTOR_EPISODE].clone())


def _relayed(key: str) -> str:
    return f"_relayed_{key}"
