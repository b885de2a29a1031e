"""The training loop, evaluation, and runs on disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .evaluation import evaluate
    from .trainer import Trainer

# Imported on first use, so that the command line can answer --help without loading torch.
_MODULES = {"Trainer": "trainer", "evaluate": "evaluation"}

__all__ = ["Trainer", "evaluate"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
