"""Removes units from a model and replaces its parts, with the optimisers following."""

from .remove import remove_units
from .replace import replace_module

__all__ = ["remove_units", "replace_module"]
