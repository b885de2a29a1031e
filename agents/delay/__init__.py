"""Learning later than acting: delayed gradients, late feedback and per-step updates."""

from .feedback import LateFeedback
from .optimizer import DelayedOptimizer
from .stepwise import StepLearner

__all__ = ["DelayedOptimizer", "LateFeedback", "StepLearner"]
