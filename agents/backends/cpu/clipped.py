"""PPO's losses with their gradients, a block at a time. `losses.PPOLoss` is the plain form.

Each takes the block's `frames`, the `total` weight of its minibatch, and two matrices of `size`
columns whose rows are `down` apart. It adds to the `statistics`, in the order of `STATISTICS`.
"""

import math
from typing import Annotated, Any, NamedTuple

from numpy import float32 as f32
from numpy import float64 as f64

from ...networks.heads import IMPOSSIBLE
from .launch import inlined
from .native import Bools, Doubles, Floats, Ints, routine

STATISTICS = ("policy_loss", "entropy", "kl", "clip_fraction", "value_loss")
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Samples(NamedTuple):
    """A row for each frame of the rollout."""

    value_target: Floats
    value_weight: float
    old_log_prob: Floats
    advantage: Floats
    weight: Floats
    clip: float
    entropy_weight: float
    action: Floats  # a Gaussian's own samples
    stretch: Floats  # the log of the slope from there to the env's
    is_squashed: int
    choice: Ints
    valid: Bools
    is_masked: int


SamplesPointer = Annotated[Any, Samples]


@routine
def squared_error(
    given: SamplesPointer, frames: Ints, rows: int, total: float,
    values: Floats, gradient: Floats, down: int, size: int, statistics: Doubles,
) -> None:  # fmt: skip
    samples, squares = given[0], 0.0
    for n in range(rows):
        error = values[n * down] - samples.value_target[frames[n]]
        gradient[n * down] = error * (2 * samples.value_weight / total)
        squares += error * error
    statistics[4] += squares / total


@inlined
def _slope(
    ratio: float, log_ratio: float, advantage: float, entropy: float, share: float, clip: float,
    statistics: Doubles,
) -> float:  # fmt: skip
    """Add one sample to the statistics, and return d loss / d log-probability."""
    clipped = 1 - clip if ratio < 1 - clip else 1 + clip if ratio > 1 + clip else ratio
    is_capped = (clipped - ratio) * advantage < 0
    statistics[0] -= share * advantage * (clipped if is_capped else ratio)
    statistics[1] += share * entropy
    statistics[2] += share * (ratio - 1 - log_ratio)
    statistics[3] += share * (clipped != ratio)
    return 0.0 if is_capped else -share * ratio * advantage


@routine
def gaussian(
    given: SamplesPointer, frames: Ints, rows: int, total: float,
    outputs: Floats, gradient: Floats, down: int, size: int, statistics: Doubles,
) -> None:  # fmt: skip
    samples, size = given[0], size // 2
    for n in range(rows):
        frame, mean, d = frames[n], outputs + n * down, gradient + n * down
        log_prob = -size * _LOG_ROOT_TWO_PI - samples.stretch[frame]
        entropy = size * (0.5 + _LOG_ROOT_TWO_PI) + samples.stretch[frame]
        for j in range(size):
            log_std = mean[size + j]
            precision = math.exp(-log_std)
            z = (samples.action[frame * size + j] - mean[j]) * precision
            log_prob -= 0.5 * z * z + log_std
            entropy += log_std
            d[j], d[size + j] = z * precision, z * z - 1
        share, log_ratio = samples.weight[frame] / total, log_prob - samples.old_log_prob[frame]
        bonus, ratio = share * samples.entropy_weight, math.exp(log_ratio)
        slope, by_log_std = 0.0, -bonus
        if samples.is_squashed:  # its entropy is estimated, as −ratio × log-probability
            entropy = -ratio * log_prob
            slope, by_log_std = bonus * ratio * (log_prob + 1), 0.0
        advantage = samples.advantage[frame]
        slope += _slope(ratio, log_ratio, advantage, entropy, share, samples.clip, statistics)
        for j in range(size):
            d[j] *= slope
            d[size + j] = slope * d[size + j] + by_log_std


@routine
def categorical(
    given: SamplesPointer, frames: Ints, rows: int, total: float,
    outputs: Floats, gradient: Floats, down: int, size: int, statistics: Doubles,
) -> None:  # fmt: skip
    samples = given[0]
    for n in range(rows):
        frame, logits, d = frames[n], outputs + n * down, gradient + n * down
        top = f32(-math.inf)
        for j in range(size):
            if samples.is_masked and not samples.valid[frame * size + j]:
                logits[j] = IMPOSSIBLE
            top = max(top, logits[j])
        mass = f32(0)
        for j in range(size):
            d[j] = math.exp(logits[j] - top)
            mass += d[j]
        log_mass, entropy = top + math.log(mass), f32(0)
        for j in range(size):
            d[j] /= mass
            entropy -= d[j] * (logits[j] - log_mass)
        share, choice = samples.weight[frame] / total, samples.choice[frame]
        log_ratio = f64(logits[choice] - log_mass - samples.old_log_prob[frame])
        ratio, advantage = math.exp(log_ratio), samples.advantage[frame]
        slope = _slope(ratio, log_ratio, advantage, entropy, share, samples.clip, statistics)
        for j in range(size):
            d[j] *= share * samples.entropy_weight * (logits[j] - log_mass + entropy) - slope
        d[choice] += slope
