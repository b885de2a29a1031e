"""The loader that logged models name. Its module path is stored in them, so it must not move."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .runs.policy_file import load_policy


class PolicyModel:
    """Maps observations `[env, ...]` to the likeliest actions.

    A dict with `observation` gives a dict with `action` and the next recurrent state, to be passed
    in beside the next observation. State that is left out starts at zero.
    """

    def __init__(self, path: str) -> None:
        self._actor = load_policy(path)

    @torch.no_grad()
    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        actor, is_dict = self._actor, isinstance(model_input, Mapping)
        given = model_input if is_dict else {"observation": model_input}
        dtype, shape = next(actor.parameters()).dtype, actor.network.observation_shape
        observation = torch.tensor(np.asarray(given["observation"]), dtype=dtype)
        if observation.shape[1:] != shape:
            wanted = ", ".join(["envs", *map(str, shape)])
            raise ValueError(f"observations must be [{wanted}], not {list(observation.shape)}")
        state = actor.initial_state(len(observation))
        if state and not is_dict:
            raise ValueError(
                'this policy has a memory: pass {"observation": ...}, and from the second step on '
                f"also the {' and '.join(state)} that came back"
            )
        for key in state.keys() & given.keys():
            state[key] = torch.tensor(np.asarray(given[key]), dtype=dtype).view_as(state[key])
        action, _, state = actor.stepper(deterministic=True)(observation, state)
        outputs = {key: value.numpy() for key, value in {"action": action, **state}.items()}
        return outputs if is_dict else outputs["action"]


def _load_pyfunc(path: str) -> PolicyModel:
    return PolicyModel(path)
