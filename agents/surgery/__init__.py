"""Removes units from a model and replaces its parts, with the optimisers following."""

from .compaction import compact
from .remove import remove_units
from .replace import replace_module
from .resize import resize_to

__all__ = ["compact", "remove_units", "replace_module", "resize_to"]
