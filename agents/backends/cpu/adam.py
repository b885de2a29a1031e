"""An optimiser's weights and moments as flat arrays, for `descent` to step."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .chain import parted, zeros

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SETTINGS = ("rate", "beta1", "beta2", "eps", "decay")


class FlatAdam:
    """`load` copies them in, and `store` writes them back."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._sizes = parameters, [p.numel() for p in parameters]
        names = "weights", "mean", "square", "gradient"
        self.arrays = {name: zeros(sum(self._sizes)) for name in names}
        *stored, self._gradients = (parted(self.arrays[name], parameters) for name in names)
        self._views = [view for views in stored for view in views]

    @torch.no_grad()
    def load(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns Adam's settings, under `Descent`'s names. `steps` is its count so far."""
        group, states = optimizer.param_groups[0], [optimizer.state[p] for p in self._parameters]
        if not states[0]:
            for parameter, state in zip(self._parameters, states, strict=True):
                state["step"] = torch.zeros((), dtype=torch.float32)
                state.update({key: torch.zeros_like(parameter) for key in _MOMENTS})
        self._tensors = self._parameters + [state[key] for key in _MOMENTS for state in states]
        self._counts = [state["step"] for state in states]
        torch._foreach_copy_(self._views, self._tensors)
        self.steps = self._counts[0].item()
        settings = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        return dict(zip(_SETTINGS, map(float, settings), strict=True))

    @torch.no_grad()
    def store(self, steps: int) -> None:
        """That many have been taken since `load`."""
        count = torch.scalar_tensor(self.steps + steps, dtype=torch.float32)
        counts = [count] * len(self._counts)
        torch._foreach_copy_(self._tensors + self._counts, self._views + counts)
        fresh = torch._foreach_clone(self._gradients)  # pyright: ignore[reportAttributeAccessIssue]
        for parameter, gradient in zip(self._parameters, fresh, strict=True):
            parameter.grad = gradient
