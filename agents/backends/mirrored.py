"""Notices that plain code which a fast path repeats has been edited or patched.

The self-check would miss an edit that matters only now and then, such as a term that starts late.
So each file's checksum is kept here. After an edit, make the fast path do the same if it must, and
then enter the new value, which `tests/agents/backends/test_mirrored.py` prints.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from .check import Declined

CHECKSUMS = {
    "algorithms.advantages": 0x608D0D6A,
    "algorithms.agent": 0x6D2592D8,
    "algorithms.descent": 0x5D406575,
    "algorithms.losses": 0xBF29D3D2,
    "algorithms.ppo": 0x19F3D9CE,
    "algorithms.rollout": 0xFF2D0717,
    "algorithms.trpo": 0x75A99E58,
    "masks.layers": 0x22E82360,
    "masks.sparse_linear": 0x1481E5CF,
    "masks.sparse_products": 0xCF909B32,
    "natural.divergence": 0xAD9DA9B4,
    "natural.fisher": 0xA236616D,
    "networks.adapter": 0x7875B4EE,
    "networks.cells.unitwise": 0xAD777139,
    "networks.heads": 0x426E2998,
    "networks.inputs": 0x2A8894F4,
    "networks.modules": 0x434CD211,
    "networks.network": 0xC11F6629,
    "networks.normalizer": 0x3920742B,
    "networks.product": 0xF4CC7A4A,
    "networks.recurrent": 0x7207837C,
}
_TORCH_LAYERS = [nn.Linear, nn.Tanh, nn.ReLU, nn.Conv2d, nn.Flatten, nn.Sequential]
NETWORKS = ("masks.layers", *(name for name in CHECKSUMS if name.startswith("networks.")))


def checksum(source: str) -> int:
    """Comments, blank lines and line endings don't count."""
    lines = (line.rstrip() for line in re.sub(r"#.*", "", source).splitlines())
    return zlib.crc32("\n".join(filter(None, lines)).encode())


class _Module:
    """A module and its classes, as they were when sparsefly was imported."""

    def __init__(self, name: str) -> None:
        module = import_module(f"..{name}", __package__)
        self.file = f"agents/{name.replace('.', '/')}.py"
        self.checksum = checksum(Path(str(module.__file__)).read_text("utf-8"))
        kinds = [v for v in vars(module).values() if isinstance(v, type)]
        owners = [module, *(kind for kind in kinds if kind.__module__ == module.__name__)]
        owners += _TORCH_LAYERS if name == "masks.layers" else []
        self._saved = [(owner, dict(vars(owner))) for owner in owners]
        self._live, self._copies = list(map(vars, owners)), [saved for _, saved in self._saved]

    def patched(self) -> str | None:
        for owner, saved in self._saved if self._live != self._copies else ():
            if (now := vars(owner)) != saved:
                # A module's new names, such as those of torch.compile, replace nothing.
                for name in {*now, *saved} if isinstance(owner, type) else saved:
                    if now.get(name) is not saved.get(name) and _matters(name, now):
                        return f"{owner.__name__}.{name}"
                saved.update(now)  # so that the next look is quick again
        return None


def _matters(name: str, namespace: Mapping[str, Any]) -> bool:
    """Python notes things of its own in a namespace, such as `__slotnames__` on copying."""
    return not name.startswith("__") or callable(namespace.get(name))


MODULES = {name: _Module(name) for name in CHECKSUMS}


def require_unchanged(names: Iterable[str]) -> None:
    for name in names:
        module = MODULES[name]
        if module.checksum != CHECKSUMS[name]:
            raise Declined(f"{module.file} has been edited")
        if attribute := module.patched():
            raise Declined(f"{attribute} has been replaced")
