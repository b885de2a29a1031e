"""The learning experiments that `learning.py` runs: for each, labelled command lines."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

SEEDS = (10, 11, 12)  # tuning used seeds below 10
FRESH_SEEDS = (13, 14, 15)  # for settings that were changed after a run on those three
LATER_SEEDS = (40, 41, 42)
WINDS = ("constant", "sparse", "sparser", "switch_once", "switch_many")
SPARSITIES = (0.5, 0.8, 0.9, 0.95)
LATE_SENSES = (10, 20, 30, 40)  # ms
LATE_GRADIENTS = (0, 16, 32, 64)  # optimiser steps
MUJOCO = {"HalfCheetah-v5": (17, 6), "Hopper-v5": (11, 3), "Walker2d-v5": (17, 6)}  # in, out
POPGYM = (
    "NoisyPositionOnlyCartPoleHard",
    "PositionOnlyCartPoleHard",
    "PositionOnlyPendulumHard",
    "NoisyPositionOnlyPendulumHard",
    "RepeatPreviousEasy",
    "RepeatPreviousHard",
)

_CARTPOLE = "env=gym env.id=CartPole-v1"
_HIDDEN_VELOCITIES = (
    "env=gym env.id=hidden_velocities:CartPoleNoVelocity-v0 env.num_envs=32 total_frames=4e5 "
    "actor.hidden=[32] critic.hidden=[32] agent.gamma=0.98 agent.gae_lambda=0.9 "
    "agent.learning_rate=3e-3"
)
# What the presets change for a pruned pair, apart from its schedule.
_AS_IF_PRUNED = dict.fromkeys(MUJOCO, "agent.entropy_weight=0.005")
_AS_IF_PRUNED["Hopper-v5"] = "agent.entropy_weight=0.009 agent.gamma=0.993"
_SHORT_PLUME = "total_frames=2e6"
_LONG_TRIP = "env=homing env.outbound_steps=100 total_frames=5e6"


class Case(NamedTuple):
    arguments: str
    timed: bool = False  # the first seed runs by itself, on all cores, and its time is reported
    winds: tuple[str, ...] = ()  # further regimes in which to score the policy
    peer: bool = False  # Stable-Baselines3 trains it
    seeds: tuple[int, ...] = SEEDS
    compensation: float = 0.0  # of its `DelayedOptimizer`
    curve: bool = False  # it is also evaluated every 100,000 frames, with the clock stopped

    @property
    def key(self) -> str:
        if self.compensation:
            return f"compensated by {self.compensation:g} {self.arguments}"
        return f"peer {self.arguments}" if self.peer else self.arguments


def _narrow(sparsity: float, inputs: int = 9, outputs: int = 2, part: str = "actor") -> str:
    """A dense network with at least as many weights as a sparse one of 64 × 64 units keeps."""
    ends = inputs + outputs
    active = (1 - sparsity) * (ends * 64 + 64 * 64)
    width = math.ceil((math.sqrt(ends**2 + 4 * active) - ends) / 2)
    return f"{part}.hidden=[{width},{width}]"


def _mujoco() -> dict[str, Case]:
    cases = {}
    for agent, (task, sizes) in itertools.product(("ppo", "trpo"), MUJOCO.items()):
        env = f"env=gym env.id={task}"
        seeds = FRESH_SEEDS if (agent, task) == ("trpo", "Hopper-v5") else SEEDS
        dense, name = Case(f"agent={agent} {env}", seeds=seeds), f"{agent}, {task}"
        cases |= {
            f"{name}, dense": dense,
            f"{name}, sparse": Case(f"agent=sparse_{agent} {env}", seeds=seeds),
            f"{name}, narrow": Case(f"{dense.arguments} {_narrow(0.9, *sizes)}", seeds=seeds),
            f"{name}, peer": Case(dense.arguments, peer=True, seeds=seeds[:1]),
        }
    return cases


def _on_mujoco(lines: Callable[[str], dict[str, str]], first_seed: int) -> dict[str, Case]:
    """Each task's `lines`, labelled "algorithm, method, task"."""
    seeds = tuple(range(first_seed, first_seed + 5))
    return {
        f"{method}, {task}": Case(f"{line} env=gym env.id={task}", seeds=seeds)
        for task in MUJOCO
        for method, line in lines(task).items()
    }


def _both_sparse(task: str) -> dict[str, str]:
    (inputs, outputs), pruned = MUJOCO[task], "pruning.critic=true sparsity="
    narrow = {
        s: f"agent=ppo {_narrow(s, inputs, outputs)} {_narrow(s, inputs, 1, 'critic')}"
        for s in (0.9, 0.95)
    }
    return {
        "ppo, dense": "agent=ppo",
        "ppo, 90%": f"agent=sparse_ppo {pruned}0.9",
        "ppo, 95%": f"agent=sparse_ppo {pruned}0.95",
        "ppo, unpruned": f"agent=ppo {_AS_IF_PRUNED[task]}",
        # The lowest whole percentage that leaves Hopper's pair within the dense one's weights.
        "ppo, static": "agent=ppo sparsity=0.73 pruning.critic=true pruning.method=none "
        "actor.hidden=[128,128] critic.hidden=[128,128]",
        "ppo, narrow 90%": narrow[0.9],
        "ppo, narrow 95%": narrow[0.95],
        "trpo, dense": "agent=trpo",
        "trpo, 90%": f"agent=sparse_trpo {pruned}0.9",
    }


def _pruning_rules(task: str) -> dict[str, str]:
    """With the dense runs' own hyperparameters."""
    start, exponent = (0.2, 0.5) if task == "HalfCheetah-v5" else (0.4, 0)
    shared = (
        f"agent=sparse_ppo pruning.critic=true pruning.start={start} pruning.interval=0.005 "
        f"pruning.rate_exponent={exponent} agent.entropy_weight=0"
    )
    shared += " agent.gamma=0.99" * (task == "Hopper-v5")
    lines = {"ppo, dense": "agent=ppo"}
    for sparsity in 0.95, 0.98:
        lines[f"ppo, {sparsity:.0%} by Fisher"] = line = f"{shared} {sparsity=}"
        lines[f"ppo, {sparsity:.0%} by magnitude"] = (
            f"{line} pruning.by=magnitude pruning.refit=false"
        )
    return lines


def _sparsity() -> dict[str, Case]:
    cases = {"dense": Case(f"agent=ppo {_SHORT_PLUME}")}
    methods = {"gradual": "gradual", "static": "none", "SET": "set", "RigL": "rigl"}
    for sparsity in SPARSITIES:
        for label, method in methods.items():
            arguments = f"agent=ppo sparsity={sparsity} pruning.method={method} {_SHORT_PLUME}"
            cases[f"{label} {sparsity}"] = Case(arguments)
        cases[f"narrow dense {sparsity}"] = Case(f"agent=ppo {_narrow(sparsity)} {_SHORT_PLUME}")
    return cases


def _delay() -> dict[str, Case]:
    def hover(arguments: str, compensation: float = 0.0) -> Case:
        line = f"agent=ppo env=hover total_frames=1e6 {arguments}"
        return Case(line, seeds=LATER_SEEDS, compensation=compensation)

    cases = {}
    for ms in LATE_SENSES:
        late = f"env.delay=0 env.sensory_delay_seconds={ms / 1000}"
        cases[f"feed-forward {ms}"] = hover(late)
        cases[f"LSTM actor {ms}"] = hover(f"{late} actor.memory=lstm actor.hidden=[64]")
    for steps in LATE_GRADIENTS:
        late = f"agent.delay={steps}"
        cases[f"plain {steps}"] = hover(late)
        cases[f"compensated {steps}"] = hover(late, 20_000 if steps else 0)
        cases[f"quarter rate {steps}"] = hover(f"{late} agent.learning_rate=7.5e-4")
    return cases


def _popgym() -> dict[str, Case]:
    def case(agent: str, task: str, more: str = "") -> Case:
        cell = "memory=lru {0}.memory_span=null" if task == "RepeatPreviousHard" else "memory=gru"
        cells = " ".join(f"{part}.{cell.format(part)}" for part in ("actor", "critic"))
        line = f"agent={agent} env=gym env.id=popgym:popgym-{task}-v0 {cells} {more}"
        return Case(line.strip(), seeds=LATER_SEEDS)

    cases = {f"{task}, ppo": case("ppo", task) for task in POPGYM}
    for task in "PositionOnlyPendulumHard", "RepeatPreviousEasy":
        cases[f"{task}, sparse"] = case("sparse_ppo", task, "sparsity=0.8")
    wider = "actor.hidden=[128,64] agent.gae_lambda=0.7"
    cases["RepeatPreviousHard, tuned"] = case("ppo", "RepeatPreviousHard", wider)
    return cases | {f"{task}, trpo": case("trpo", task) for task in POPGYM}


def studies(mushroom_body: str) -> dict[str, dict[str, Case]]:
    wired = (
        f"agent=connectome_ppo connectome.file={mushroom_body}/left_adjacency.csv "
        f"connectome.annotations={mushroom_body}/left_cell_labels.csv total_frames=3e6"
    )
    workers = f"agent=ppo collector=multi_sync {_SHORT_PLUME}"
    return {
        "cartpole": {
            f"{agent}, {collector}": Case(
                f"agent={agent} collector={collector} {_CARTPOLE}", seeds=FRESH_SEEDS
            )
            for agent in ("ppo", "sparse_ppo")
            for collector in ("fast", "sync", "multi_sync")
        },
        "cartpole_more": {
            "trpo": Case(f"agent=trpo {_CARTPOLE}"),
            "online_ac": Case(f"agent=online_ac {_CARTPOLE}"),
            "lstm_ppo, no velocities": Case(f"agent=lstm_ppo {_HIDDEN_VELOCITIES}"),
            "lstm_trpo, no velocities": Case(
                f"agent=lstm_trpo {_HIDDEN_VELOCITIES} agent.max_kl=0.02 "
                "agent.damping=0.01 agent.critic_epochs=4"
            ),
            "ppo, no velocities": Case(f"agent=ppo {_HIDDEN_VELOCITIES}"),
        },
        "delay": _delay(),
        "memory": {
            agent: Case(
                f"agent={agent} env=plume_memory",
                timed=agent.startswith("lstm"),
                seeds=LATER_SEEDS,
                curve=agent.startswith("lstm"),
            )
            for agent in ("lstm_ppo", "lstm_trpo", "sparse_lstm_trpo", "ppo")
        },
        "popgym": _popgym(),
        "sparsity": _sparsity(),
        "shrink": {"unpruned": Case(workers), "halved": Case(f"{workers} shrink.hidden=[32,32]")},
        "tasks": {
            "hover": Case("agent=sparse_ppo env=hover", timed=True),
            "fixation": Case("agent=sparse_ppo env=fixation", timed=True),
            "homing 50": Case("agent=lstm_ppo env=homing", timed=True),
            "homing 100": Case(f"agent=lstm_ppo {_LONG_TRIP}", timed=True, seeds=FRESH_SEEDS),
            "homing 100, feed-forward": Case(f"agent=ppo {_LONG_TRIP}"),
        },
        "winds": {
            "mixed": Case(
                "agent=lstm_ppo env=plume_memory env.wind=mixed total_frames=12e6 "
                "agent.gae_lambda=0.98",
                True,
                WINDS,
                seeds=FRESH_SEEDS,
            )
        },
        "mujoco": _mujoco(),
        "both_sparse": _on_mujoco(_both_sparse, 70),
        "pruning_rules": _on_mujoco(_pruning_rules, 60),
        "connectome": {
            "mushroom body": Case(wired),
            "shuffled": Case(f"{wired} connectome.control=shuffle"),
        },
    }
