"""Numba's cache never serves an old kernel, and is never needed."""

import itertools
import sys
from importlib import import_module, invalidate_caches
from pathlib import Path

import pytest

from sparsefly.agents.backends.cpu import launch

KERNEL = """
{imports}
from . import constants
from .parts import shifted

@kernel
def step(x):
    return shifted(x) * constants.SCALE
"""
PARTS = """
{imports}
from .constants import SHIFT

@part
def shifted(x):
    return {formula}
"""
IMPORTS = {
    "envs": "from sparsefly.envs.backend import compiled as kernel, kernel_part as part",
    "agents": "from .launch import kernel, inlined as part",
}
_numbers = itertools.count()


@pytest.fixture(params=IMPORTS)
def package(request, tmp_path, monkeypatch):
    """Writes a package with a kernel, and imports it as a new process would."""
    name, imports = f"kernels{next(_numbers)}", IMPORTS[request.param]
    (folder := tmp_path / name).mkdir()
    source = Path(launch.__file__).read_text()
    (folder / "launch.py").write_text(source.replace("from ..", "from sparsefly.agents.backends."))
    (folder / "kernel.py").write_text(KERNEL.format(imports=imports))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")

    def load(formula="x + SHIFT", shift=1, scale=2):
        (folder / "parts.py").write_text(PARTS.format(imports=imports, formula=formula))
        (folder / "constants.py").write_text(f"SHIFT, SCALE = {shift}, {scale}")
        for module in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[module]
        invalidate_caches()
        step = import_module(f"{name}.kernel").step
        return step(10), bool(getattr(step, "_dispatcher", step).stats.cache_hits)

    load.folder = folder
    return load


def test_an_edit_to_another_file_reaches_the_kernel(package):
    assert package() == (22, False)
    assert package() == (22, True)
    assert package(formula="x - SHIFT") == (18, False)
    assert package(shift=3) == (26, False)
    assert package(scale=5) == (55, False)


def test_a_kernel_runs_with_nowhere_to_cache_it(package, monkeypatch):
    (blocked := package.folder / "__pycache__").touch()  # a file in the way stops root too
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(blocked))
    assert package() == package() == (22, False)
