"""Agents and their networks, and the same masks, pruning, Fisher and delay for your own models."""

from .delay import DelayedOptimizer, LateFeedback, StepLearner
from .masks.apply import apply_masks
from .masks.census import count_weights
from .masks.sparse_linear import SparseLinear
from .natural.fisher import Fisher
from .natural.trust_region import TrustRegion
from .networks.build import make_actor, make_critic
from .objectives import TRPOLoss
from .online import OnlineActorCritic
from .ppo import PPO
from .schedules import SET, GradualPruning, RigL, UnitPruning
from .surgery import compact, remove_units, replace_module
from .trpo import TRPO

__all__ = [
    "PPO",
    "SET",
    "TRPO",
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
    "make_actor",
    "make_critic",
    "remove_units",
    "replace_module",
]
