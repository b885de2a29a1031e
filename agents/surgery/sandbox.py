"""Lets a model be run and altered on trial, leaving no mark on it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def sandbox(model: nn.Module) -> Iterator[None]:
    """Afterwards, every attribute, buffer and random generator is as it was.

    Parameters may be replaced inside, but not written to. Unlike a deep copy, this works on any
    model and does not double its memory.
    """
    saved = [(module, dict(vars(module))) for module in model.modules()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for module, attributes in saved:
            vars(module).update(
                {key: held.copy() for key, held in attributes.items() if type(held) in (dict, list)}
            )
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer.detach().clone()
        with torch.random.fork_rng(cuda_devices(model), device_type="cuda"), torch.no_grad():
            yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def cuda_devices(model: nn.Module) -> list[torch.device]:
    return list({weight.device for weight in model.parameters() if weight.is_cuda})


def random_state(devices: list[torch.device]) -> Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])
