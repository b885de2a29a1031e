"""The fly tasks, for subclassing."""

from .fixation.task import Fixation
from .homing.task import Homing
from .hover.task import Hover
from .plume.task import Plume, PlumeMemory

__all__ = ["Fixation", "Homing", "Hover", "Plume", "PlumeMemory"]
