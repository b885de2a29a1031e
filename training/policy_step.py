"""A policy as a function of plain tensors, for use outside TorchRL."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.data import Bounded
from torchrl.envs import EnvBase
from torchrl.modules import set_recurrent_mode

from ..agents.networks import adapter, modes
from ..agents.networks.modules import Actor
from ..agents.networks.specs import MASK_KEY, action_part, dotted
from ..collectors.fitting import action_specs
from ..collectors.stock import prepared
from ..envs.base import BatchedEnv


class PolicyStep(nn.Module):
    """Maps observations, any mask and the state to the likeliest actions and the next state."""

    def __init__(self, actor: Any, env: EnvBase | None = None) -> None:
        super().__init__()
        modes.hold_still(actor)
        self.actor, self.senses = actor, adapter.senses(actor)
        self.state_keys, self.action_keys = adapter.state_keys(actor), actor.dist_sample_keys
        self.input_names = list(map(dotted, [*self.senses, *self.state_keys]))
        self.output_names = list(map(dotted, self.action_keys))
        self.output_names += [f"next_{dotted(key)}" for key in self.state_keys]
        self._specs: dict[Any, Any] = {}
        self.limits: dict[Any, Any] = {}
        if env is not None and not (isinstance(actor, Actor) and actor.head.parts):
            given = prepared(env, actor).observation_spec.to("cpu")[(0,) * len(env.batch_size)]
            self._specs = {key: given[key] for key in (*self.senses, *self.state_keys)}
            # Training hands the env what its spec allows, and so must this.
            for key, spec in action_specs(env, actor).items():
                is_real = spec.dtype.is_floating_point
                if isinstance(spec, Bounded) and (is_real or isinstance(env, BatchedEnv)):
                    self.limits[key] = action_part(key, spec, len(env.batch_size))
        elif not isinstance(actor, Actor):
            raise ValueError("an actor of your own needs env=, for the shapes of its inputs")

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if type(actor := self.actor) is not Actor:
            return self.by_calling(*inputs)
        given = dict(zip([*self.senses, *self.state_keys], inputs, strict=True))
        state = {key: given[key] for key in self.state_keys}
        outputs, state = actor.network(actor.network.read(given).unsqueeze(0), state)
        head = actor.head
        action = head.act(head.masked(outputs[0], given.get(head.mask_key)), deterministic=True)
        actions = action.values() if isinstance(action, dict) else [action]
        return *map(self._handed, self.action_keys, actions), *map(state.get, self.state_keys)  # pyright: ignore[reportReturnType]

    def by_calling(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The same through the actor's own TensorDict interface, which is the definition."""
        given = dict(zip([*self.senses, *self.state_keys], inputs, strict=True))
        rows, dtype = inputs[0].shape[0], next(self.actor.parameters()).dtype
        given = {k: v.to(dtype) if v.is_floating_point() else v for k, v in given.items()}
        given["is_init"] = inputs[0].new_zeros(rows, 1, dtype=torch.bool)
        with set_recurrent_mode(False):
            written = self.actor(TensorDict(given, [rows]))
        actions = [self._handed(key, written[key]) for key in self.action_keys]
        return *actions, *(written[adapter.next_key(key)] for key in self.state_keys)

    def _handed(self, key: Any, action: Tensor) -> Tensor:
        if (part := self.limits.get(key)) is None:
            return action
        action = action.reshape(-1, *part.shape)
        low, high = (action.new_tensor(side).view(part.shape) for side in (part.low, part.high))
        if part.is_real:
            return action.clamp(low, high)
        return (action + low).to(getattr(torch, part.dtype))

    def examples(self, rows: int) -> tuple[Tensor, ...]:
        """Random inputs with a state of zero, spread like those seen in training where known."""
        if isinstance(self.actor, Actor):
            found = _examples_of(self.actor, rows)
        else:
            found = {key: spec.rand((rows,)) for key, spec in self._specs.items()}
            found |= {key: torch.zeros_like(found[key]) for key in self.state_keys}
            if MASK_KEY in found:
                found[MASK_KEY] = torch.ones_like(found[MASK_KEY])
        chosen = (found[key] for key in (*self.senses, *self.state_keys))
        return tuple(x.float().contiguous() if x.is_floating_point() else x for x in chosen)


def _examples_of(actor: Actor, rows: int) -> dict[Any, Tensor]:
    network, head = actor.network, actor.head
    joined, found = torch.randn(rows, *network.observation_shape), actor.initial_state(rows)
    if network.normalizer is not None:
        joined = joined / network.normalizer.gain() + network.normalizer.mean
    columns = joined.flatten(1).split([math.prod(e.encoded_shape) for e in network.entries], 1)
    for entry, values in zip(network.entries, columns, strict=True):
        if entry.choices:
            values = (torch.rand(rows, len(entry.choices)) * torch.tensor(entry.choices)).long()
            values += torch.tensor(entry.starts or 0)
        found[entry.key] = values.reshape(rows, *entry.shape)  # pyright: ignore[reportArgumentType]
    if head.mask_key is not None:
        draws = [torch.rand(rows, count) for count in head.choices]
        found[head.mask_key] = torch.cat([d >= d.median(1, True).values for d in draws], 1)  # pyright: ignore[reportArgumentType]
    return found
