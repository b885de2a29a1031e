"""Faster forms of the stages that `seam.stage` marks. Each proves itself against the plain code."""

from .. import seam
from .choice import Backend

__all__ = ["Backend"]

seam.default = Backend()
