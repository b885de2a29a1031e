"""Writes the likeliest action, from a network's logits and means."""

import math
from collections.abc import Sequence

from ....agents.networks.heads import IMPOSSIBLE, Head, Part
from ....agents.networks.product import Product
from ...policy_step import PolicyStep
from .source import Source, literal
from .stages import Ids


def action_parts(step: PolicyStep, outputs: int) -> Sequence[Part]:
    """A policy of format 1 has none of its own, and may have been given its env's."""
    head = step.actor.head
    if head.parts or step.limits:
        return head.parts or list(step.limits.values())
    if head.name == "gaussian":
        size = outputs // 2
        return [Part("action", (size,), "float32", (-math.inf,) * size, (math.inf,) * size)]
    is_one_hot = head.name == "one_hot"
    return [Part("action", (outputs,) * is_one_hot, "int64", (0,), (outputs - 1,), is_one_hot)]


def split_outputs(parts: Sequence[Part], outputs: Ids) -> tuple[Ids, Ids]:
    """The logits and the means."""
    layout = Product(parts)
    logits = sum(layout.choices)
    return outputs[:logits], outputs[logits : logits + len(layout.low)]


def write_actions(c: Source, head: Head, parts: Sequence[Part], outputs: Ids, mask: int) -> None:
    """`mask` is where the action mask starts in `observation`, if the head takes one."""
    logits, means = split_outputs(parts, outputs)
    logit = c.gathered(logits) if len(logits) else 0
    if head.mask_key is not None:
        masking = f"if (observation[{mask} + i] == 0.0f) v[{logit} + i] = {literal(IMPOSSIBLE)};"
        c.each(len(logits), masking)
    place = real = 0
    for part in parts:
        for low, high in zip(part.low, part.high, strict=True):
            if part.is_real:
                value = _real(head, real, f"v[{c.place[means[real]]}]", low, high)
                c.line(f"action[{place}] = {value};")
                place, real = place + 1, real + 1
                continue
            count = int(high - low) + 1
            index, logit = f"argmax(v + {logit}, {count})", logit + count
            if part.one_hot:
                c.each(count, f"action[{place} + i] = 0.0f;")
                c.line(f"action[{place} + {index}] = 1.0f;")
            else:
                c.line(f"action[{place}] = (float)({index} + {int(low)});")
            place += count if part.one_hot else 1


def _real(head: Head, index: int, value: str, low: float, high: float) -> str:
    if getattr(head, "squash", False):
        value = f"fast_tanh({value}, limit)"
    if head.is_scaled:
        value = f"{literal(head.centre[index])} + {literal(head.half[index])} * {value}"
    return value if math.isinf(high) else f"clamp({value}, {literal(low)}, {literal(high)})"
