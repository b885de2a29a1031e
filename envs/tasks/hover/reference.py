"""A controller that keeps the fly level."""

import numpy as np
import torch
from torch import Tensor

from . import model as m


def level(observation: Tensor) -> Tensor:
    """Proportional-derivative control of attitude and height, as wing angles in radians."""
    down, heading, spin, velocity, position = observation.split([3, 2, 3, 3, 3], 1)
    up, (sin, cos) = -down, heading.unbind(1)
    # The rotation's rows are the world's axes in the body's frame. The body's x has no part along
    # the horizontal direction to the left of its heading.
    left = torch.stack([torch.zeros_like(sin), up[:, 2], -up[:, 1]], 1)
    left = torch.nn.functional.normalize(left)
    ahead = torch.linalg.cross(left, up)
    x = cos.unsqueeze(1) * ahead - sin.unsqueeze(1) * left
    y = sin.unsqueeze(1) * ahead + cos.unsqueeze(1) * left
    error = 0.5 * torch.stack([up[:, 1] - y[:, 2], x[:, 2] - up[:, 0], y[:, 0] - x[:, 1]], 1)

    wanted = -3600.0 * error - 84.0 * m.SPIN_UNIT * spin
    steering = wanted @ wanted.new_tensor(np.linalg.inv(m.ACCELERATION[3:, 7:])).T
    height = m.VELOCITY_UNIT * velocity + 5.0 * m.POSITION_UNIT * position
    return torch.cat([-(up * height).sum(1, keepdim=True), steering], 1)
