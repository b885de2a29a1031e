"""What record.py measures in the release, and the tests measure again in today's code.

Only public names are used, so that this file runs against both.
"""

import dataclasses
import inspect
import io
import json
import re
import shlex
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import torch
from tensordict import TensorDict
from torch import nn
from torch.distributions import Normal
from torchrl.envs import GymEnv

from sparsefly import agents, collectors, envs, training

RECORDED = Path(__file__).parent / "recorded"
PACKAGES = ("agents", "collectors", "envs", "training")
TASKS = ("plume", "plume_memory", "homing", "hover", "fixation")
ROUNDING = {"rtol": 1e-3, "atol": 1e-4}  # float32, on another processor or backend


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text("utf-8"))


def plain(value):
    return json.loads(json.dumps(value, default=repr))


def sparsefly(line):
    """Run the installed command, which must succeed, and return what it printed."""
    (command,) = entry_points(group="console_scripts", name="sparsefly")
    with redirect_stdout(io.StringIO()) as printed:
        status = command.load()(shlex.split(line))
    assert status == 0, f"sparsefly {line}"
    return printed.getvalue()


def flags(command):
    options = re.findall(r"^  (-.*?)(?:  |$)", sparsefly(f"{command} --help"), re.MULTILINE)
    return sorted(word.rstrip(",") for word in " ".join(options).split() if word.startswith("-"))


def exported(name):
    package, name = name.split(".")
    return getattr(import_module(f"sparsefly.{package}"), name)


def parameters(function):
    """Each as [name, kind], followed by its default if it has one."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [plain(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def fields(thing):
    if dataclasses.is_dataclass(thing):
        return [field.name for field in dataclasses.fields(thing)]
    return list(getattr(thing, "_fields", ()))


def flatten(config, prefix=""):
    flat = {}
    for key, value in config.items():
        is_section = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return flat


def resolved(line):
    return json.loads(relative(json.dumps(flatten(training.resolve(shlex.split(line))))))


def relative(text):
    """A config names its files by absolute paths, which would not hold on another machine."""
    return text.replace(f"{Path.cwd()}/", "")


def write_user_yaml(folder):
    """The files that some recorded configs name."""
    mine = "agent:\n  name: lstm_trpo\n  max_kl: 0.02\nenv:\n  name: plume_memory\n"
    mine += "  wind: switch_once\ntotal_frames: 2e7\n"
    (folder / "mine.yaml").write_text(mine, "utf-8")
    (folder / "windows.yaml").write_text(mine, "utf-16", newline="\r\n")
    (folder / "short.yaml").write_text("agent: trpo\nenv: hover\nseed: 4\n", "utf-8-sig")
    (folder / "base.yaml").write_text("seed: 5\nsparsity: 0.5\n", "utf-8")
    layered = "defaults:\n  - base\n  - override /agent: trpo\nseed: 6\n"
    (folder / "layered.yaml").write_text(layered, "utf-8")


def instances(folder):
    """One of each exported class, and of what the manual says that calls return."""
    env = envs.make_env("hover", num_envs=2, seed=0, episode_steps=4)
    wired, model = agents.make_connectome_actor(env), nn.Linear(2, 1)

    def networks():
        return agents.make_actor(env, hidden=(4,)), agents.make_critic(env, hidden=(4,))

    def policy():
        return Normal(model(torch.eye(2)), 1.0)

    optimizer = torch.optim.SGD(model.parameters())
    learner = agents.StepLearner(lambda _, now: model(now["x"])[:, 0], [optimizer])
    learner.start({"x": torch.eye(2)})
    trainer = training.Trainer(agents.PPO(*networks()), env, frames_per_batch=8)
    (stats,) = trainer.iterate(8)
    with training.Run(trainer, folder / "run", tracking=False) as run:
        pass
    return {
        "agents.PPO": trainer.agent,
        "agents.TRPO": agents.TRPO(*networks()),
        "agents.OnlineActorCritic": agents.OnlineActorCritic(*networks()),
        "agents.TRPOLoss": agents.TRPOLoss(wired),
        "agents.SET": agents.SET(),
        "agents.RigL": agents.RigL(),
        "agents.GradualPruning": agents.GradualPruning(0.5),
        "agents.UnitPruning": agents.UnitPruning([2]),
        "agents.Connectome": agents.synthetic_mushroom_body(),
        "agents.DelayedOptimizer": agents.DelayedOptimizer(optimizer, delay=1),
        "agents.LateFeedback": agents.LateFeedback(model),
        "agents.StepLearner": learner,
        "agents.Fisher": agents.Fisher(model, policy),
        "agents.TrustRegion": agents.TrustRegion(),
        "agents.SparseLinear": agents.SparseLinear(2, 2, inputs=[0], outputs=[1]),
        "envs.FlyEnv": env,
        "envs.Task": env.task,
        "envs.Start": envs.Start(None, None),
        "envs.Step": envs.Step(*[None] * 6),
        "training.Trainer": trainer,
        "training.Run": run,
        "actor": trainer.agent.actor,
        "actor.network": trainer.agent.actor.network,
        "critic": trainer.agent.critic,
        "critic.network": trainer.agent.critic.network,
        "gym env": envs.make_env("CartPole-v1", num_envs=2),
        "collector": collectors.make_collector(env, wired, frames_per_batch=8),
        "stats": stats,
        "evaluation": trainer.evaluate(episodes=2),
        "flight": envs.record_flights(env.for_evaluation(episodes=1))[0],
        "count": agents.count_weights(wired),
        "activity": agents.record_activity(wired, env.rollout(2, wired)),
        "trust-region step": agents.TrustRegion().step(model, policy, lambda now: now.mean.sum()),
        "learner step": learner.step({"x": torch.eye(2)}),
    }


def small_env(task):
    if task == "one-hot":  # as TorchRL's own wrapper gives discrete actions
        env = GymEnv("CartPole-v1")
        env.set_seed(0)
        return env
    return envs.make_env(task, num_envs=2, seed=0)


_standard = partial(agents.make_actor, hidden=(5,))
_wired = partial(agents.make_connectome_actor, connectome="edges.csv", annotations="types.csv")
ACTORS = {
    "gaussian": ("hover", partial(_standard, sparsity=0.5)),
    "categorical": ("CartPole-v1", partial(_standard, activation="relu", normalize=False)),
    "one_hot": ("one-hot", _standard),
    "lstm": ("plume_memory", partial(_standard, memory="lstm", memory_layers=2, sparsity=0.3)),
    "convolutional": ("fixation", partial(_standard, channels=(2, 2), state_dependent_std=True)),
    "layered_connectome": ("hover", partial(_wired, weights="dale", inhibitory="K")),
    "recurrent_connectome": (
        "hover",
        partial(_wired, form="recurrent", weights="gains", inhibitory="O", leak=0.5),
    ),
}


def wave(*shape):
    """Inputs that depend on no random generator."""
    return torch.arange(torch.Size(shape).numel()).mul(1.7).sin().view(shape)


@torch.no_grad()
def outputs(module, shape):
    """What an actor or a critic writes over three steps, with its memory carried."""
    steps, state = [], {}
    for observation in wave(3, 2, *shape):
        step = module(TensorDict({"observation": observation, **state}, [2]))
        state = dict(step.get("next", TensorDict()).items())
        keys = ("action", "action_log_prob", "loc", "scale", "logits", "state_value")
        steps.append({key: step[key] for key in keys if key in step} | state)
    return {key: torch.stack([step[key] for step in steps]) for key in steps[0]}


def weights(module):
    """The parameters as they act, since the number stored under a mask is free to differ."""
    masks = dict(module.network.named_buffers())
    return {
        name: value.detach() * masks.get(f"{name}_mask", 1)
        for name, value in module.network.named_parameters()
    }


def resume(folder, total_frames):
    """Go on from a run's checkpoint. Returns the weights before and after, and the figures."""
    trainer = training.build_trainer(training.resolve([f"resume={folder}"]))
    agent = trainer.agent

    def both():
        return {"actor": weights(agent.actor), "critic": weights(agent.critic)}

    with training.Run(trainer, folder, resume=True, tracking=False):
        before = both()
        rows = [figures(vars(stats) | stats.metrics) for stats in trainer.iterate(total_frames)]
    return {"before": before, "after": both(), "rows": rows}


def figures(row):
    """A row of metrics without its timings."""
    return {
        key: value
        for key, value in row.items()
        if not key.startswith(("time", "seconds", "frames_per_second", "metrics", "notes"))
    }


def predictions(model, shape, has_memory):
    """An MLflow model's answers over three steps, called as the manual shows."""
    answers = [{}]
    for observation in wave(3, 2, *shape).numpy():
        if has_memory:
            answers.append(model.predict(answers[-1] | {"observation": observation}))
        else:
            answers.append({"action": model.predict(observation)})
    return [{key: torch.from_numpy(value) for key, value in each.items()} for each in answers[1:]]


def user_model_outputs(model):
    """The outputs of the masked model of record.py, and its gradients."""
    model.zero_grad()
    features = model["conv"](wave(4, 2, 6)).tanh()
    features = model["gru"](model["lstm"](features)[0])[0].flatten(1)
    output = model["edges"](model["forced_sparse"](model["linear"](features).tanh()))
    output.square().sum().backward()
    return {"output": output.detach()} | {name: p.grad for name, p in model.named_parameters()}


def surrogate(loss):
    batch = {
        "observation": wave(6, 14),
        "action": wave(6, 4).flip(0),
        "action_log_prob": wave(6) - 4,
        "advantage": wave(6, 1),
    }
    return loss(TensorDict(batch, [6]))["loss_objective"].detach()


def go_on(env, step):
    """Six more steps from the middle of an episode."""
    steps = []
    for action in wave(6, *env.action_spec.shape):
        step["action"] = action if env.action_spec.dtype.is_floating_point else (action > 0).long()
        done, step = env.step_and_maybe_reset(step)
        steps.append(done["next"].select("observation", "reward", "terminated", "truncated"))
    return torch.stack(steps).to_dict()


def finish_late_learning(model, optimizer, feedback):
    """Settle the open tickets, apply every queued gradient, and return the weights."""
    for ticket in feedback.open_tickets:
        optimizer.zero_grad()
        feedback.settle(ticket, lambda output: output.square().mean())
        optimizer.step()
    optimizer.flush()
    return {name: value.detach() for name, value in model.named_parameters()}
