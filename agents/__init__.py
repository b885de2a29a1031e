"""Agents and their networks, and the same masks, pruning, Fisher and delay for your own models."""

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
from .objectives import TRPOLoss
from .online import OnlineActorCritic
from .ppo import PPO
from .schedules import SET, GradualPruning, RigL, UnitPruning
from .surgery import compact, remove_units, replace_module, resize_to
from .trpo import TRPO

__all__ = [
    "PPO",
    "SET",
    "TRPO",
    "Connectome",
    "DelayedOptimizer",
    "Fisher",
    "GradualPruning",
    "LateFeedback",
    "OnlineActorCritic",
    "RigL",
    "SparseLinear",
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
