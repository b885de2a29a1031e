"""The training loop, evaluation, and runs on disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cli import main as main
    from .config.experiment import build_trainer as build_trainer
    from .config.resolve import resolve as resolve
    from .evaluation import evaluate as evaluate
    from .export import export_policy as export_policy
    from .runs.folder import read_config as read_config
    from .runs.folder import read_metrics as read_metrics
    from .runs.origin import init_from as init_from
    from .runs.policy_file import load_policy as load_policy
    from .runs.run import Run as Run
    from .tracking.tracker import send_run as send_run
    from .trainer import Trainer as Trainer

# Imported on first use, so that the command line can answer --help without loading torch.
_MODULES = {
    "Run": "runs.run",
    "Trainer": "trainer",
    "build_trainer": "config.experiment",
    "evaluate": "evaluation",
    "export_policy": "export",
    "init_from": "runs.origin",
    "load_policy": "runs.policy_file",
    "main": "cli",
    "read_config": "runs.folder",
    "read_metrics": "runs.folder",
    "resolve": "config.resolve",
    "send_run": "tracking.tracker",
}

__all__ = list(_MODULES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
