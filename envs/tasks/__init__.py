"""The fly tasks, for subclassing."""

from ..original import pin
from .fixation.task import Fixation
from .homing.task import Homing
from .hover.task import Hover
from .plume.task import Plume, PlumeMemory

__all__ = ["Fixation", "Homing", "Hover", "Plume", "PlumeMemory"]

for _task in Fixation, Homing, Hover, Plume, PlumeMemory:
    pin(_task)
