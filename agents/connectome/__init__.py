"""Connectome files, the actors wired from them, and experiments on those actors."""

from .reader import load_connectome
from .synthetic import synthetic_mushroom_body
from .wiring import Connectome

__all__ = ["Connectome", "load_connectome", "synthetic_mushroom_body"]
