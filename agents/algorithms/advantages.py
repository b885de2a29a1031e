"""Generalised advantage estimation."""

import torch
from torch import Tensor

from .rollout import weighted_mean


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    trace: Tensor | float,
) -> Tensor:
    """A_t = δ_t + γ λ A_{t+1}, with δ_t = r_t + γ V(s'_t) − V(s_t) (Schulman et al. 2016).

    All tensors are [env, time, 1], and `trace` is λ. A termination is worth 0, while a time limit
    bootstraps from `next_value`, the value of its true last observation. The sum stops at both.
    """
    if not reward.shape == value.shape == next_value.shape == terminated.shape == done.shape:
        raise ValueError("rewards, values and flags must all have the same shape, [env, time, 1]")
    advantage = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    decay = (~done).to(advantage.dtype) * (gamma * trace)
    # Each pass doubles the number of steps that a sum covers, so T steps take log₂ T passes.
    span = 1
    while span < advantage.shape[1]:
        advantage[:, :-span] += decay[:, :-span] * advantage[:, span:]
        decay[:, :-span] = decay[:, :-span] * decay[:, span:]
        span *= 2
    return advantage


def standardised(advantage: Tensor, weight: Tensor) -> Tensor:
    centred = advantage - weighted_mean(advantage, weight)
    return centred / (weighted_mean(centred.square(), weight).sqrt() + 1e-8)
