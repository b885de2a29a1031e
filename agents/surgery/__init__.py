"""Removes units from a model and replaces its parts, with the optimisers following."""

from .compaction import compact
from .remove import remove_units, resize_to
from .replace import replace_module

__all__ = ["compact", "remove_units", "replace_module", "resize_to"]
