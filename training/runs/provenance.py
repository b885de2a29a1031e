"""What a run was made with."""

import getpass
import platform
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

_PACKAGES = ("sparsefly", "torchrl", "tensordict", "gymnasium", "numba", "numpy", "mlflow")


def provenance() -> dict[str, Any]:
    user = "unknown"
    with suppress(OSError, KeyError):  # a container's user may have no name
        user = getpass.getuser()
    found = {"started": time.time(), "user": user, "program": sys.argv[0] or "python"}
    return found | {"versions": _versions(), "git": _git_state()}


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | {"torch": str(torch.__version__)}  # only this names the CUDA build


def _git_state() -> dict[str, str | bool] | None:
    """The commit of the working directory's repository, and whether its files differ from it."""
    try:
        commit = _git("rev-parse", "HEAD")
        return {"commit": commit, "dirty": bool(_git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(command, capture_output=True, check=True, timeout=5)
    return done.stdout.decode(errors="replace").strip()
