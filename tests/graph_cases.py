"""Short trainings for the CUDA backend: on a GPU, or rehearsed on the CPU."""

from contextlib import nullcontext

import torch

from sparsefly.agents import PPO, TRPO, make_actor, make_critic
from sparsefly.agents.backends.cuda.rehearsal import Rehearsal
from sparsefly.envs import make_env
from sparsefly.training import Trainer

STEPS, ENVS = 4, 6  # the tests renew the pool of starts every 4 steps
TASKS = {  # with episodes that end within a test
    "plume": {},
    "plume_memory": {"protocol": "singh2023", "curriculum_frames": 0},
    "fixation": {"episode_steps": 5, "sensory_delay_seconds": 0.03},
    "homing": {"outbound_steps": 2, "inbound_steps": 3, "motor_delay_seconds": 0.04},
    "hover": {"episode_steps": 5},
}
SETTINGS = {
    PPO: {"epochs": 1, "minibatch_size": 12, "learning_rate": 0.01},
    TRPO: {"critic_epochs": 1, "minibatch_size": 24, "cg_steps": 2, "fisher_fraction": 0.7},
}


def build(
    backend="auto", task="fixation", algorithm=PPO, *, device="cpu", actor=None, critic=None,
    memory=None, schedules=(), steps=STEPS, env=None, **settings,
):  # fmt: skip
    torch.manual_seed(0)
    env = (
        env(device) if env else make_env(task, num_envs=ENVS, seed=0, device=device, **TASKS[task])
    )
    options = {"hidden": (5,), "memory": memory}
    actor = actor(env) if actor else make_actor(env, sparsity=0.5, **options)
    critic = critic(env) if critic else make_critic(env, **options)
    agent = algorithm(actor.to(device), critic.to(device), **SETTINGS.get(algorithm, {}) | settings)
    return Trainer(
        agent,
        env,
        frames_per_batch=ENVS * steps,
        backend=backend,
        schedules=schedules,
        diagnostics_every=0,
    )


def train(trainer, iterations, body=None):
    """All that a user can see of each iteration. Only `eager` runs as the CPU really does."""
    is_rehearsed = trainer.agent.device.type == "cpu" and not trainer._backend.is_eager
    seen = []
    with Rehearsal() if is_rehearsed else nullcontext():
        for stats in trainer.iterate(iterations * trainer.frames_per_iteration):
            figures = {k: v for k, v in stats.metrics.items() if not k.startswith("time/")}
            figures |= {"episodes": stats.episodes, "return": stats.episode_return or 0}
            weights = [p.detach().clone() for p in trainer.agent.parameters()]
            # The rollout is kept as it is, so a replay that wrote over it would show.
            latest = trainer.agent.latest
            rollout = {} if latest is None else dict(latest.items(True, True))
            seen.append(({k: float(v) for k, v in figures.items()}, weights, rollout))
            if body:
                body(trainer, stats.iteration)
    return seen


def same_as_eager(iterations=7, body=None, **case):
    """Returns the trainer that had graphs."""
    wanted = train(build("eager", **case), iterations, body)
    found = train(trainer := build(**case), iterations, body)
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-3, equal_nan=True)
    return trainer


def counts(trainer, of="replays"):
    return {name: getattr(stage, of) for name, stage in trainer._backend.graphs.stages.items()}


def notes(trainer):
    """But for the Fisher product's, whose plain code a graph holds just as well."""
    return [note for note in trainer.backend_notes if not note.startswith("The Fisher product")]
