"""Training from graphs equals eager training. Without a GPU, tapes are played in their place."""

import copy
import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from graph_cases import ENVS, STEPS, TASKS, build, counts, notes, same_as_eager, train
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal

from sparsefly.agents import (
    PPO,
    SET,
    TRPO,
    Cell,
    GradualPruning,
    RigL,
    UnitPruning,
)
from sparsefly.agents.algorithms import losses
from sparsefly.agents.backends.cuda import graphs, replay
from sparsefly.agents.backends.cuda.rehearsal import Rehearsal
from sparsefly.envs import FlyEnv, episodes, make_env
from sparsefly.envs.tasks import Fixation
from sparsefly.envs.tasks.plume import model

slow = pytest.mark.slow
on_either = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(episodes, "_STEPS_PER_POOL", STEPS)
    monkeypatch.setattr(model, "EPISODE_STEPS", 5)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # eager too, as in a graph


@on_either
@pytest.mark.parametrize(("algorithm", "memory"), [(PPO, None), (TRPO, "lstm")])
@pytest.mark.parametrize(
    "task", [t if t == "homing" else pytest.param(t, marks=slow) for t in TASKS]
)
def test_every_task_trains_as_it_does_eagerly(task, algorithm, memory, device):
    trainer = same_as_eager(task=task, algorithm=algorithm, memory=memory, device=device)
    assert not notes(trainer)
    assert len(counts(trainer)) == (3 if algorithm is PPO else 4)
    assert min(counts(trainer).values()) >= 3
    assert set(counts(trainer, "captures").values()) == {1}


@pytest.mark.parametrize(
    "case",
    [
        {"max_kl": 1e-4},
        pytest.param({"algorithm": TRPO, "memory": "lstm", "max_kl": 5}, marks=slow),
    ],
)
def test_an_iteration_reads_the_device_once_and_once_more_for_a_backtrack(case):
    trainer, reads, backtracks = build(**case), [], []
    with Rehearsal() as rehearsal, rehearsal.counting():
        for stats in trainer.iterate(8 * ENVS * STEPS):
            reads.append(len(rehearsal.reads))
            backtracks.append(stats.metrics.get("agent/backtracks", 0))
            rehearsal.reads.clear()
    # The fifth iteration also checks the ratios.
    assert [n - extra for n, extra in zip(reads, backtracks, strict=True)][4:] == [2, 1, 1, 1]
    assert any(backtracks[5:]) == ("algorithm" in case)


def test_steps_after_max_kl_are_void_as_if_the_loop_had_left():
    case = {"max_kl": 1e-4, "minibatch_size": 4, "weight_decay": 0.1}
    wanted, found = (train(build(backend, **case), 1) for backend in ("eager", "auto"))
    assert 1 <= wanted[0][0]["agent/gradient_steps"] < 6
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)


class Leaky(Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.linear = nn.Linear(input_size + hidden_size, hidden_size)

    def step(self, x, h):
        return 0.5 * h + self.linear(torch.cat([x, h], -1)).sin()


def own_actor(env):
    layers = nn.Linear(5, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 2), NormalParamExtractor()
    body = TensorDictModule(nn.Sequential(*layers), ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        body, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
    )


@dataclass(frozen=True, kw_only=True)
class Staged(Fixation):
    def training_stages(self):
        return {0: self, 5 * ENVS * STEPS + 2 * ENVS: Fixation(episode_steps=3)}

    def step(self, state, action, noise):
        step = super().step(state, action, noise)
        return step._replace(reward=step.reward * torch.tensor([2.0], device=state.device))


def l1(agent, minibatch):
    return 0.1 * minibatch["features"].abs().mean()


SERVED = {
    "a penalty": {"penalties": {"l1": l1}},
    "a penalty in TRPO": {"algorithm": TRPO, "penalties": {"l1": l1}},
    "a user's cell": {"memory": Leaky, "recompute_advantages": True},
    "a user's modules": {"task": "homing", "actor": own_actor, "critic": lambda _: nn.Linear(5, 1)},
    "a lag and a delay": {"memory": "lru", "lag": 1, "delay": 1, "iterations": 8},
    "two phases of the pool": {"steps": STEPS // 2, "iterations": 9},
    "a user's task with a curriculum": {
        "env": lambda device: FlyEnv(Staged(), num_envs=ENVS, seed=0, device=device),
        "iterations": 8,
    },
}


@slow
@on_either
@pytest.mark.parametrize("case", SERVED)
def test_what_users_bring_is_captured_too(case, device):
    trainer = same_as_eager(device=device, **SERVED[case])
    assert not notes(trainer)
    assert min(counts(trainer).values()) >= 1


@slow
@on_either
@pytest.mark.parametrize(
    "schedule", [GradualPruning(0.8, start=0.0, end=1.0), RigL(end=1.0), SET(end=1.0)]
)
def test_pruning_and_rewiring_need_no_new_capture(schedule, device):
    trainer = same_as_eager(schedules=[schedule], device=device)
    assert set(counts(trainer, "captures").values()) == {1}
    assert set(counts(trainer).values()) == {3}


@slow
@on_either
def test_a_change_of_shape_gets_a_new_graph_and_the_old_one_is_freed(device):
    old = []

    def body(trainer, iteration):
        if iteration == 5 and not trainer._backend.is_eager:
            old.extend(
                weakref.ref(s._recent[-1].graph) for s in trainer._backend.graphs.stages.values()
            )

    schedules = [UnitPruning([3], start=0.35, end=0.35, critic=True)]
    gc.disable()  # so that it is not left to a later collection
    try:
        trainer = same_as_eager(14, body, schedules=schedules, device=device)
        assert [graph() is None for graph in old] == [True, False, True]
    finally:
        gc.enable()
    assert counts(trainer, "captures") == {"rollout": 2, "episodes": 1, "learning": 2}


WEIGHT = {"l2": 0.0}


def l2(agent, _):
    return WEIGHT["l2"] * sum(p.square().sum() for p in agent.parameters())


class Doubled(losses.PPOLoss):
    def forward(self, minibatch):
        terms = super().forward(minibatch)
        return terms.set("loss_critic", 2 * terms["loss_critic"])


def replace_loss(agent, _):
    agent.loss = Doubled(agent.actor, agent.critic, clip=0.1, entropy_weight=0.1, value_weight=1)


def add_hook(agent, _):
    agent.critic.network.layers[0].register_forward_hook(lambda *given: 2 * given[-1])


def patch_function(_, monkeypatch):
    monkeypatch.setattr(losses, "entropy_of", lambda _, log_prob, ratio: log_prob)


CHANGES = {
    "clip": lambda agent, _: setattr(agent, "clip", 0.001),
    "the learning rate": lambda agent, _: agent.optimizer.param_groups[0].update(lr=0.1),
    "the loss": replace_loss,
    "a hook": add_hook,
    "a penalty's global": lambda *_: WEIGHT.update(l2=0.5),
    "a patched function": patch_function,
    "a frozen weight": lambda agent, _: agent.parameters()[0].requires_grad_(False),
    "a loaded state": lambda agent, _: agent.load_state_dict(copy.deepcopy(agent.state_dict())),
}


@pytest.mark.parametrize(
    "change", [c if c == "clip" else pytest.param(c, marks=slow) for c in CHANGES]
)
def test_a_change_in_mid_run_is_followed(change):
    with pytest.MonkeyPatch.context() as monkeypatch:

        def body(trainer, iteration):
            if iteration == 5:
                CHANGES[change](trainer.agent, monkeypatch)
            if iteration == 6:
                monkeypatch.undo()
                WEIGHT["l2"] = 0.0

        trainer = same_as_eager(6, body, penalties={"l2": l2})
    assert counts(trainer)["learning"] == (2 if change == "the learning rate" else 1)
    if change == "a hook":
        assert trainer.backend_notes == [
            "PPO's update runs on the plain code: PPO.critic.module.layers.0 has a hook"
        ]


def test_a_baked_in_learning_rate_would_fail_these_tests(monkeypatch):
    """The backend is broken here, so that each replay takes the rate of the first."""
    first, lifted = {}, graphs._numbers_as_tensors

    def baked_in(args, device):
        for optimizer in getattr(args[0], "optimizers", ()):
            group = optimizer.param_groups[0]
            if group is first.setdefault("group", group) and optimizer.state:
                group["lr"] = group["decayed"][0] = first.setdefault("lr", group["lr"])
        return lifted(args, device)

    monkeypatch.setattr(graphs, "_numbers_as_tensors", baked_in)
    with pytest.raises(AssertionError, match="not close"):
        same_as_eager(5)


@slow
@pytest.mark.parametrize("fault", ["a failed capture", "a wrong graph"])
def test_a_failure_leaves_no_trace_in_the_run(monkeypatch, fault):
    def captured(play, device, generators):
        play()
        if fault == "a failed capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: {buffer: torch.zeros_like(made) for buffer, made in play().items()}

    monkeypatch.setattr(replay, "captured", captured)
    trainer = same_as_eager(6)
    assert set(counts(trainer).values()) == {0}
    cause = "not permitted" if fault == "a failed capture" else "failed its self-check"
    assert [cause in note for note in trainer.backend_notes] == [True] * 3


@slow
def test_a_penalty_that_reads_the_device_is_named_and_the_rollout_is_still_captured():
    def nosy(_, minibatch):
        return minibatch["features"].mean() * float(minibatch["advantage"].std())

    trainer = same_as_eager(5, penalties={"nosy": nosy})
    line = nosy.__code__.co_firstlineno + 1
    assert trainer.backend_notes == [
        "PPO's update runs on the plain code: aten._local_scalar_dense.default "
        f"(test_graphs.py:{line}) reads the device"
    ]
    assert counts(trainer) == {"rollout": 1, "episodes": 1, "learning": 0}


@slow
def test_an_env_on_the_host_leaves_only_the_rollout_uncaptured():
    def cart_pole(device):
        return make_env("CartPole-v1", num_envs=ENVS, seed=0, device=device)

    trainer = same_as_eager(5, env=cart_pole)
    assert counts(trainer) == {"episodes": 1, "learning": 1}
    assert (
        "The rollout runs on the plain code: the env steps or draws on the host"
        in trainer.backend_notes
    )


@slow
@on_either
def test_a_run_resumes_from_between_replays(device):
    def body(trainer, iteration):
        if iteration == 6:
            states.append(copy.deepcopy(trainer.state_dict()))

    states, case = [], {"algorithm": TRPO, "memory": "gru", "device": device}
    wanted = train(build(**case), 8, body)[6:]
    assert type(states[0]["agent"]["optimizers"][0]["param_groups"][0]["lr"]) is float
    resumed = build(**case)
    resumed.load_state_dict(states[0])
    torch.testing.assert_close(train(resumed, 8), wanted, atol=1e-4, rtol=1e-3)


@slow
def test_a_nan_from_a_captured_env_is_named_and_reaches_no_weight():
    def body(trainer, iteration):
        if iteration == 4:
            trainer.env.state[2] = torch.nan

    with pytest.raises(FloatingPointError, match=r"Fixation returned a non-finite .* in copy 2"):
        train(trainer := build(), 6, body)
    assert counts(trainer)["learning"] == 1
    assert all(p.isfinite().all() for p in trainer.agent.parameters())
    assert not trainer.can_save
