"""Rollouts: the fast in-process collector, and TorchRL's own behind the same interface."""

from .choose import make_collector

__all__ = ["make_collector"]
