"""One step of a built-in actor as C99 that holds only what its actions depend on."""

import ctypes
import math
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....agents.backends.check import Declined
from ....agents.backends.guards import declined, require_built_in
from ...policy_step import PolicyStep
from .actions import action_parts, split_outputs, write_actions
from .header import Field, fields, header
from .lowering import Lowering, Unsupported
from .source import Source
from .stages import Memory


class Translation(NamedTuple):
    files: dict[str, bytes]
    layout: dict[str, list[Field]]
    live: np.ndarray  # for each entry of the state, whether it is updated


@torch.no_grad()
def translate(step: PolicyStep) -> Translation:
    actor = step.actor
    try:
        require_built_in(actor, "actor", any_layers=True)
        lowered = Lowering(actor.network)
    except (Declined, Unsupported) as error:
        if isinstance(error, Unsupported):
            error = declined(actor, "actor", error.module, str(error))
        raise ValueError(f"C can't be written, as {error}. Export to torch or onnx") from None
    parts = action_parts(step, len(lowered.outputs))
    layout = fields(actor, parts)
    needed = lowered.needed_for(np.concatenate(split_outputs(parts, lowered.outputs)))
    c, live = Source(len(needed)), np.zeros(sum(field.size for field in layout["state"]), bool)
    for stage in lowered.stages:
        stage.write(c, needed)
        if isinstance(stage, Memory):
            live[stage.places] = needed[stage.after]
    mask = sum(math.prod(entry.shape) for entry in actor.network.entries)
    write_actions(c, actor.head, parts, lowered.outputs, mask)
    texts = {"policy.c": c.text(), "policy.h": header(layout, c.work_size)}
    return Translation({name: text.encode("ascii") for name, text in texts.items()}, layout, live)


def compiled(translation: Translation) -> Callable[..., Sequence[Tensor]] | None:
    """As a function like `PolicyStep`, or None if this machine has no `cc`."""
    if (compiler := shutil.which("cc")) is None:
        return None
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in translation.files.items():
            Path(folder, name).write_bytes(content)
        command = [compiler, "-std=c99", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"]
        if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            raise ValueError(f"policy.c was not written, as cc fails on it: {done.stderr[:500]}")
        function = ctypes.CDLL(str(Path(folder, "policy.so"))).policy_step
    function.argtypes, function.restype = [ctypes.c_void_p] * 3, None
    seen, kept, given = translation.layout.values()

    def step(*inputs: Tensor) -> list[Tensor]:
        rows = len(inputs[0])
        flat = [each.reshape(rows, -1).float() for each in inputs]
        actions = torch.zeros(rows, sum(field.size for field in given))
        arrays = torch.cat([*flat, actions], 1)
        sizes = [sum(field.size for field in own) for own in (seen, kept, given)]
        for row in arrays:
            function(*(each.data_ptr() for each in row.split(sizes)))
        columns = arrays.split([field.size for field in (*seen, *kept, *given)], 1)[len(seen) :]
        found = [x.reshape(rows, *f.shape) for x, f in zip(columns, kept + given, strict=True)]
        return found[len(kept) :] + found[: len(kept)]

    return step
