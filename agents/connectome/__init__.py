"""Connectome files, the actors wired from them, and experiments on those actors."""

from .actor import make_connectome_actor
from .experiments import lesion, lesioned_ids, random_lesion, record_activity
from .reader import load_connectome
from .synthetic import synthetic_mushroom_body
from .wiring import Connectome

__all__ = [
    "Connectome",
    "lesion",
    "lesioned_ids",
    "load_connectome",
    "make_connectome_actor",
    "random_lesion",
    "record_activity",
    "synthetic_mushroom_body",
]
