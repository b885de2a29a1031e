"""A discrete actor as a C function, which an env with a compiled rollout calls at each step."""

import ctypes
import math
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32

from .chain import Evaluations, Evaluator, evaluate_rows
from .gemm import TILE_ROWS
from .launch import in_parallel, inlined, share
from .native import Floats, Ints, Structs, linked, routine


class _Turns(NamedTuple):
    evaluation: Evaluations
    envs: int
    steps: int
    inputs: int
    choices: int
    parts: int
    threads: int
    noise: Floats  # [time, env, choice]
    logits: Floats  # these three go by env first
    actions: Ints
    log_probs: Floats


class CompiledPolicy:
    """`function(context, step, observations)` writes `actions[:, step]`, for float32 vectors.

    It takes the random draws of all the steps now.
    """

    def __init__(self, evaluator: Evaluator, inputs: int, envs: int, steps: int) -> None:
        choices, (parts, threads) = evaluator.outputs, evaluator.team(envs)
        self.actions, self.log_probs = (
            np.empty((envs, steps), np.int64),
            np.empty((envs, steps), f32),
        )
        self.logits = np.empty((envs, steps, choices), f32)
        noise = torch.empty(steps, envs, choices, dtype=torch.float32).exponential_().numpy()
        sizes = {"envs": envs, "steps": steps, "inputs": inputs, "choices": choices}
        self._turns = Structs(_Turns, sizes | {"parts": parts, "threads": threads})
        self._turns.set(evaluation=evaluator.struct, noise=noise, logits=self.logits)
        self._turns.set(actions=self.actions, log_probs=self.log_probs)
        self.function: ctypes._CFuncPtr = _act.function  # pyright: ignore[reportAttributeAccessIssue]
        self.context = self._turns.address
        self.written: dict[Any, np.ndarray] = {}
        """Those arrays, under the keys of a batch."""


@linked
def choose(
    rows: int, choices: int, exponential: Floats, every: int, logits: Floats, actions: Ints,
    log_probs: Floats,
) -> None:  # fmt: skip
    """`heads.chosen`, for one row in `every` of the last three."""
    for n in range(rows):
        row, top = logits + n * every * choices, f32(-math.inf)
        for j in range(choices):
            top = max(top, row[j])
        chosen, best, mass = 0, f32(-1), f32(0)
        for j in range(choices):
            odds = math.exp(row[j] - top)
            score, mass = odds / exponential[n * choices + j], mass + odds
            chosen, best = j if score > best else chosen, max(best, score)
        actions[n * every], log_probs[n * every] = chosen, row[chosen] - top - math.log(mass)


@inlined
def _act_part(part: int, parts: int, given: Annotated[Any, _Turns], step: int, x: Floats) -> None:
    evaluation, envs, steps, inputs, choices, _, _, noise, logits, actions, log_probs = given[0]
    first, stop = share(envs, TILE_ROWS, part, parts)
    rows, at, noise = stop - first, first * steps + step, noise + (step * envs + first) * choices
    logits = logits + at * choices
    evaluate_rows(evaluation, part, x + first * inputs, rows, logits, steps * choices)
    choose(rows, choices, noise, steps, logits, actions + at, log_probs + at)


@routine
def _act(given: Annotated[Any, _Turns], step: int, observations: Floats) -> None:
    in_parallel(_act_part, given[0].parts, given[0].threads, (given, step, observations))
