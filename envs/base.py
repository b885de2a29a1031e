"""The base of all our envs: a TorchRL env whose steps are also available as raw tensors."""

from abc import abstractmethod
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

Tensors = dict[str, Tensor]


class BatchedEnv(EnvBase):
    """`num_envs` copies of a task, with batch size `[num_envs]`.

    Subclasses implement `raw_reset` and `raw_step`, which the fast collector calls directly.
    `flags` names the boolean entries of shape `[num_envs, 1]` that come with each observation.
    `is_init` is always one of them, so recurrent policies need no `InitTracker`.
    """

    def __init__(
        self,
        num_envs: int,
        observation_shape: tuple[int, ...],
        action_spec: TensorSpec,
        flags: tuple[str, ...],
        device: torch.device | str,
    ) -> None:
        if isinstance(num_envs, bool) or not isinstance(num_envs, int) or num_envs < 1:
            raise ValueError(f"num_envs must be a whole number of at least 1, not {num_envs!r}")
        device = torch.device(device)
        super().__init__(device=device, batch_size=torch.Size([num_envs]))
        self.num_envs, column = num_envs, torch.Size([num_envs, 1])

        def booleans(*names: str) -> dict[str, Any]:
            return {name: Categorical(2, column, device, torch.bool) for name in names}

        observation = Unbounded(self.batch_size + observation_shape, device, torch.float32)
        entries = {"observation": observation, **booleans("is_init", *flags)}
        self.observation_spec = Composite(entries, shape=self.batch_size, device=device)
        actions = action_spec.expand(self.batch_size + action_spec.shape)
        placed = actions.to(device)
        if device.type == "meta":  # TorchRL reads the bounds, so they need values
            placed.space = actions.space
        self.action_spec = placed
        self.reward_spec = Unbounded(column, device, torch.float32)
        endings = booleans("done", "terminated", "truncated")
        self.full_done_spec = Composite(endings, shape=self.batch_size, device=device)

    @abstractmethod
    def raw_reset(self, which: Tensor | None = None) -> Tensors:
        """Restart the envs where `which` (`[num_envs, 1]`) is true, or all of them.

        Returns the current observation entries of every env. The caller may keep the tensors.
        """

    @abstractmethod
    def raw_step(self, action: Tensor) -> Tensors:
        """The next observation entries, with `reward`, `terminated` and `truncated`."""

    @abstractmethod
    def replica(self, num_envs: int, seed: int) -> Self:
        """A new env of the same task, for a collector's worker."""

    @abstractmethod
    def for_evaluation(self, episodes: int | None = None, seed: int = 0) -> Self:
        """A new env whose first episodes after a reset make up the task's evaluation."""

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        which = None if tensordict is None else tensordict.get("_reset", None)
        entries = self.raw_reset(None if which is None else which.view(self.num_envs, 1))
        result = TensorDict(entries, self.batch_size, device=self.device)
        return result.update(self.full_done_spec.zero())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        entries = self.raw_step(tensordict.get("action").detach())
        entries["done"] = entries["terminated"] | entries["truncated"]
        return TensorDict(entries, self.batch_size, device=self.device)
