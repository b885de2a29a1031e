"""Writes `policy.h`, whose comment is the manual of one policy."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from ....agents.networks.heads import Part
from ....agents.networks.modules import Actor
from ....agents.networks.specs import dotted

_EXACT = 2**24  # the integers that a float holds

_HEADER = """\
/* One step of a policy, written by sparsefly. Compile policy.c as C99 or later.

   policy_step maps a raw observation to the likeliest action, and updates the state in place.
   Set the state to zero when an episode starts. If it has no entries, pass NULL. The three arrays
   must not overlap. It keeps nothing between calls, and takes about {stack:,} bytes of stack.

   Each array holds these entries side by side, each in row-major order. Names are percent-encoded.

{layout}
*/
#ifndef POLICY_H
#define POLICY_H

{sizes}

#ifdef __cplusplus
extern "C" {{
#endif

void policy_step(const float *observation, float *state, float *action);

#ifdef __cplusplus
}}
#endif

#endif
"""


class Field(NamedTuple):
    key: Any
    shape: tuple[int, ...]
    meaning: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def fields(actor: Actor, parts: Sequence[Part]) -> dict[str, list[Field]]:
    """Of each argument of `policy_step`."""
    seen, head = [], actor.head
    for entry in actor.network.entries:
        lows = entry.starts or (0,) * len(entry.choices)
        highs = [low + count - 1 for low, count in zip(lows, entry.choices, strict=True)]
        meaning = _integers(entry.key, lows, highs) if lows else "as the env gives it"
        seen.append(Field(entry.key, entry.shape, meaning))
    if head.mask_key is not None:
        meaning = "for each option of each choice in turn: 0 forbids it, and 1 allows it"
        seen.append(Field(head.mask_key, (sum(head.choices),), meaning))
    meaning = "a unit that no action depends on is left as it is"
    state = [Field(*each, meaning) for each in actor.network.state_shapes.items()]
    actions = [Field(part.key, part.shape, _meaning(part)) for part in parts]
    return {"observation": seen, "state": state, "action": actions}


def _meaning(part: Part) -> str:
    if part.one_hot:
        return f"one-hot, in groups of {', '.join(str(int(top) + 1) for top in part.high)}"
    if part.is_real:
        return f"real, {_ranges(part.low, part.high)}"
    return _integers(part.key, part.low, part.high)


def _integers(key: Any, lows: Sequence[float], highs: Sequence[float]) -> str:
    if max(map(abs, (*lows, *highs))) > _EXACT:
        raise ValueError(f"{dotted(key)} has whole numbers beyond {_EXACT:,}, which no float holds")
    return f"whole numbers, {_ranges(lows, highs)}"


def _ranges(lows: Sequence[float], highs: Sequence[float]) -> str:
    ranges = [f"{low:.8g} to {high:.8g}" for low, high in zip(lows, highs, strict=True)]
    return ", ".join(ranges if len(set(ranges)) > 1 else ranges[:1])


def header(layout: dict[str, list[Field]], work_size: int) -> str:
    sizes = {name.upper(): sum(field.size for field in own) for name, own in layout.items()}
    return _HEADER.format(
        stack=4 * work_size,
        layout="\n".join(line for each in layout.items() for line in _rows(*each)),
        sizes="\n".join(f"#define POLICY_{name}_SIZE {size}" for name, size in sizes.items()),
    )


def _rows(array: str, own: list[Field]) -> Iterator[str]:
    start = 0
    for field in own:
        # What is left can't end the comment, or form a trigraph or a line splice.
        name = quote(dotted(field.key), safe=" ", errors="backslashreplace")
        span = f"{array}[{start}{f'..{start + field.size - 1}' if field.size > 1 else ''}]"
        yield f'   {span:<22} "{name}" {list(field.shape)}: {field.meaning}'
        start += field.size
