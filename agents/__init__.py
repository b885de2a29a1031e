"""Agents and their networks, and the same masks, pruning, Fisher and delay for your own models."""

import sys

from . import backends as _backends  # noqa: F401  (it becomes the default)
from .algorithms.agent import Agent
from .algorithms.losses import TRPOLoss
from .algorithms.online import OnlineActorCritic
from .algorithms.ppo import PPO
from .algorithms.trpo import TRPO
from .connectome import (
    Connectome,
    lesion,
    lesioned_ids,
    load_connectome,
    make_connectome_actor,
    random_lesion,
    record_activity,
    synthetic_mushroom_body,
)
from .delay import DelayedOptimizer, LateFeedback, StepLearner
from .masks.apply import apply_masks
from .masks.census import count_weights
from .masks.files import load_masks
from .masks.layers import set_execution
from .masks.sparse_linear import SparseLinear
from .natural.fisher import Fisher
from .natural.trust_region import TrustRegion
from .networks.build import make_actor, make_critic
from .networks.cells import ResettableLSTM as _ResettableLSTM
from .networks.normalizer import Normalizer
from .networks.recurrent import Cell
from .networks.sequential import SparseSequential
from .redo import ReDo
from .schedules import SET, GradualPruning, RigL, Schedule, UnitPruning
from .surgery import compact, remove_units, replace_module, resize_to

__all__ = [
    "PPO",
    "SET",
    "TRPO",
    "Agent",
    "Cell",
    "Connectome",
    "DelayedOptimizer",
    "Fisher",
    "GradualPruning",
    "LateFeedback",
    "Normalizer",
    "OnlineActorCritic",
    "ReDo",
    "RigL",
    "Schedule",
    "SparseLinear",
    "SparseSequential",
    "StepLearner",
    "TRPOLoss",
    "TrustRegion",
    "UnitPruning",
    "apply_masks",
    "compact",
    "count_weights",
    "lesion",
    "lesioned_ids",
    "load_connectome",
    "load_masks",
    "make_actor",
    "make_connectome_actor",
    "make_critic",
    "random_lesion",
    "record_activity",
    "remove_units",
    "replace_module",
    "resize_to",
    "set_execution",
    "synthetic_mushroom_body",
]

# Modules that users pickled whole name the files in which their classes then were.
_MOVED = {"networks.families": "networks.heads", "objectives": "algorithms.losses"}
for _old, _new in _MOVED.items():
    sys.modules[f"{__name__}.{_old}"] = sys.modules[f"{__name__}.{_new}"]
vars(sys.modules[Cell.__module__])["ResettableLSTM"] = _ResettableLSTM
