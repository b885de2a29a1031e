"""The state of the fixation task, and the eye."""

import math

import torch
from torch import Tensor

from ...maths import wrap_angle

# Columns of the state, in radians. The bar's bearing, positive to the left, is followed by its
# earlier values, newest first. The eye sees the last two.
DRIFT, WIDTH, STEPS, STEPS_AHEAD, BEARING = range(5)

STEP_SECONDS = 0.02
OMMATIDIA = 80
SPACING = math.tau / OMMATIDIA
MIDDLE = (OMMATIDIA - 1) / 2
BLUR = math.radians(5.0) / (2 * math.sqrt(math.log(2)))  # σ√2, for a half-maximum width of 5°
AHEAD, SHARE_AHEAD = math.radians(30.0), 0.8  # what success takes


def luminance(bearing: Tensor, width: Tensor) -> Tensor:
    """A dark bar on white, blurred by each ommatidium's Gaussian, as `[envs, 80]`."""
    offset = wrap_angle(bearing.unsqueeze(1) - directions(bearing.device))
    half = 0.5 * width.unsqueeze(1)
    return 1.0 - 0.5 * (((offset + half) / BLUR).erf() - ((offset - half) / BLUR).erf())


def directions(device: torch.device) -> Tensor:
    return SPACING * (torch.arange(OMMATIDIA, device=device) - MIDDLE)
