"""Runs the CUDA backend on the CPU, with each graph's tape played in its place.

It shows a baked-in number, a rebound state, a repeated draw or a read of the device. It shows
nothing of streams, memory pools, cuDNN or speed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .operators import reads_device
from .recording import recorder

# On the CPU these run no operator.
_TRANSFERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu, Tensor.__repr__}


class Rehearsal(TorchFunctionMode):
    """Within it no tensor `is_cpu`, so all code takes the branches that it takes on a GPU."""

    only_watches = True

    def __init__(self) -> None:
        super().__init__()
        self.reads: list[str] = []
        """The transfers to the host so far. Within `counting()`, all other reads too."""

    def counting(self) -> TorchDispatchMode:
        return _Counter(self.reads)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch._C.TensorBase.is_cpu:
            return False
        if func in _TRANSFERS:
            self.reads.append(func.__name__)
            if (listening := recorder()) is not None:
                listening.refuse(f"Tensor.{func.__name__}", "reads the device")
        return func(*args, **(kwargs or {}))


class _Counter(TorchDispatchMode):
    only_watches = True

    def __init__(self, reads: list[str]) -> None:
        super().__init__()
        self._reads = reads

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_device(func, args):
            self._reads.append(str(func))
        return func(*args, **(kwargs or {}))
