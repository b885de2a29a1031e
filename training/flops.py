"""Counts the arithmetic that an algorithm needs: a multiply and an add for each active weight.

Work is counted in passes, each a network's forward pass on one frame. A backward pass is two, for
the inputs' gradient and the weights' (Evci et al. 2020).
"""

import math
from collections import Counter
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from ..agents import PPO, TRPO, OnlineActorCritic
from ..agents.activity import LINEAR, sample_of, watch
from ..agents.algorithms.agent import Agent, Metrics
from ..agents.connectome.layers import Circuit
from ..agents.networks import adapter

KNOWN_AGENTS = (PPO, TRPO, OnlineActorCritic)


def uses_by_layer(model: nn.Module, rollout: TensorDictBase) -> dict[str, float]:
    """How often a layer multiplies by each of its weights for one frame. The default is once."""
    steps, rows = sample_of(model, rollout, frames=2), Counter[nn.Module]()

    def see(layer: Any, x: Tensor, output: Tensor) -> None:
        if isinstance(layer, LINEAR):
            rows[layer] += x.numel() // x.shape[-1]
        elif layer.transposed:
            rows[layer] += x.numel() // layer.in_channels
        else:
            rows[layer] += output.numel() // layer.out_channels

    watch(model, steps, [m for m in model.modules() if isinstance(m, (*LINEAR, _ConvNd))], see)
    uses = {layer: count / steps.numel() for layer, count in rows.items()}
    for layer in model.modules():
        if isinstance(layer, Circuit):
            uses[layer.synapses] = layer.steps
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):  # which only look a row up
            uses.setdefault(layer, 0)
    return {name: uses[layer] for name, layer in model.named_modules() if layer in uses}


def passes_of(agent: Agent, shape: tuple[int, int], report: Metrics) -> tuple[float, float]:
    """The actor's and the critic's, to collect a batch [env, time] and to learn from it."""
    envs, frames = shape[0], shape[0] * shape[1]
    values = frames + envs  # of each step, and of what follows the last
    if isinstance(agent, PPO):
        if agent.latest is None:  # a lag holds the batch back
            return frames, 0
        epochs = _epochs_done(agent, envs, frames, report)
        estimates = math.ceil(epochs) if agent.recompute_advantages else 1
        ratios = estimates * frames * bool(agent.lag)
        return frames + ratios + 3 * epochs * frames, estimates * values + 3 * epochs * frames
    if isinstance(agent, TRPO):
        # A Fisher product is a forward-mode pass and a backward one, around one forward pass.
        fisher = agent.fisher_fraction * (1 + 4 * agent.cg_steps)
        trials = 1 + float(report.get("backtracks", 0))
        return (1 + 3 + fisher + trials) * frames, values + 3 * agent.critic_epochs * frames
    return (1 + 3) * frames, values + 3 * frames


def _epochs_done(agent: PPO, envs: int, frames: int, report: Metrics) -> float:
    if agent.max_kl is None or "gradient_steps" not in report:
        return agent.epochs
    rows = envs if any(map(adapter.is_recurrent, (agent.actor, agent.critic))) else frames
    minibatches = min(max(round(frames / (agent.minibatch_size or -(-frames // 4))), 1), rows)
    return float(report["gradient_steps"]) / minibatches
