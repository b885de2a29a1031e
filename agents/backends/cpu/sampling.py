"""Actions from a network's outputs and torch's random draws. `Family.act` is the plain form."""

import math
from typing import Any

from .launch import kernel


@kernel
def gaussian_actions(outputs: Any, normal: Any, actions: Any) -> None:
    size = actions.shape[1]
    for n in range(len(actions)):
        for j in range(size):
            actions[n, j] = outputs[n, j] + normal[n, j] * math.exp(outputs[n, size + j])


@kernel
def categorical_actions(logits: Any, exponential: Any, actions: Any) -> None:
    for n in range(len(actions)):
        best = -math.inf
        actions[n] = 0
        for j in range(logits.shape[1]):
            score = logits[n, j] - math.log(exponential[n, j])
            if score > best:
                best = score
                actions[n] = j
