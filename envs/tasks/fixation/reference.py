"""A controller that turns in proportion to the bearing of the darkness."""

import torch
from torch import Tensor

from .model import directions

_GAIN = 10.0  # 1/s


def turn_to_the_dark(max_yaw: float, observation: Tensor, is_init: Tensor) -> Tensor:
    dark, angles = 1.0 - observation[:, 0], directions(observation.device)
    bearing = torch.atan2(dark @ angles.sin(), dark @ angles.cos())
    return (_GAIN * bearing.unsqueeze(1) / max_yaw).clamp(-1.0, 1.0)
