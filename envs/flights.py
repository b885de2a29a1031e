"""Records whole episodes of a fly task."""

import numpy as np
import torch

from .fly import FlyEnv
from .task import Controller, Flight


@torch.no_grad()
def record_flights(env: FlyEnv, controller: Controller | None = None) -> list[Flight]:
    """Restart the env and fly one episode in each copy. The default is the reference controller."""
    controller = env.task.reference_controller() if controller is None else controller
    entries = env.raw_reset()
    states = [env.state]
    flying = torch.ones_like(entries["is_init"])
    steps, success = torch.zeros_like(flying, dtype=torch.int64), ~flying
    while flying.any():
        entries = env.raw_step(controller(entries["observation"], entries["is_init"]))
        states.append(env.state)
        steps += flying
        success |= flying & entries["success"]
        flying &= ~(entries["terminated"] | entries["truncated"])
    paths: np.ndarray = torch.stack(states, 1).cpu().numpy()
    outcomes = zip(paths, steps[:, 0].tolist(), success[:, 0].tolist(), strict=True)
    return [Flight(path[: length + 1], succeeded) for path, length, succeeded in outcomes]
