"""A fast path that is wrong is caught, and the check leaves no trace."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Toy, networks, snapshot

from sparsefly.agents import PPO, TRPO, make_actor, make_critic, set_execution
from sparsefly.agents.backends import Backend, choice, linearization
from sparsefly.agents.backends.check import agree
from sparsefly.agents.backends.cpu import (
    cell_loops,
    chain,
    descent,
    learner,
    learning,
    memory,
    outputs,
    sparse,
    stepping,
    workspace,
)
from sparsefly.agents.seam import using
from sparsefly.training import Trainer


def train(algorithm, backend="auto", execution="auto", **options):
    torch.manual_seed(0)
    env = Toy(64, discrete=options.pop("discrete", False))
    # With little damping, conjugate gradient would magnify rounding.
    settings = {"damping": 1.0} if algorithm is TRPO else {}
    agent = algorithm(*networks(env, sparsity=0.3, **options), **settings)
    set_execution(agent.actor, execution)
    trainer = Trainer(agent, env, frames_per_batch=512, backend=backend)
    next(trainer.iterate(512))
    return trainer


def scaled(function, place, factor=1.01):
    """The kernel, with the array that it writes at that place among its arguments a little off."""

    def wrong(*args, **kwargs):
        result = function(*args, **kwargs)
        array = result if place is None else args[place]
        array *= factor
        return result

    return wrong


FAULTS = {
    "outputs": (chain.Evaluator, "__call__", None, PPO, {}, "A network"),
    "inputs": (learner, "standardise_rows", -1, PPO, {}, "PPO's update"),
    "critic's inputs": (learner, "standardise_rows", -1, TRPO, {}, "Fitting the critic"),
    "sampling": (stepping, "_gaussian_actions", -1, PPO, {}, "Acting"),
    "cell": (cell_loops.CompiledLoops, "run", 3, PPO, {"memory": "lstm"}, "The memory"),
    "cell gradients": (cell_loops.CompiledLoops, "vjp", 2, TRPO, {"memory": "lstm"}, "The memory"),
    "cell tangents": (cell_loops.CompiledLoops, "jvp", -1, TRPO, {"memory": "lstm"}, "The Fisher"),
    "own units": (memory.FlatMemory, "write_own", -1, PPO, {"memory": "ctrnn"}, "PPO's update"),
    "fisher": (linearization._Activation, "vjp", None, TRPO, {}, "The Fisher"),
    "sparse": (sparse, "take", -1, PPO, {"execution": "sparse"}, "The sparse"),
}


@pytest.mark.parametrize(
    ("field", "algorithm", "discrete"),
    [
        *((name, PPO, False) for name in ("rate", "beta1", "advantage", "value_weight")),
        *((name, PPO, True) for name in ("old_log_prob", "clip", "entropy_weight")),
        ("value_target", TRPO, False),
    ],
)
def test_an_epoch_with_one_number_a_little_off_steps_aside(field, algorithm, discrete, monkeypatch):
    def wrong(self, index=0, /, **fields):
        right(self, index, **{k: v * 1.02 if k == field else v for k, v in fields.items()})

    right = workspace.Structs.set
    monkeypatch.setattr(workspace.Structs, "set", wrong)
    notes = train(algorithm, discrete=discrete).backend_notes
    assert notes[-1].startswith("PPO's update" if algorithm is PPO else "Fitting the critic")
    assert all("failed its self-check" in note for note in notes)


@pytest.mark.parametrize("place", [0, 1])  # γ and λ
def test_advantages_that_are_a_little_off_leave_the_epochs_compiled(place, monkeypatch):
    def wrong(*args):
        right(*args[:place], args[place] * 1.02, *args[place + 1 :])

    right = learning._advantages
    monkeypatch.setattr(learning, "_advantages", wrong)
    (note,) = train(PPO).backend_notes
    assert note.startswith("Estimating advantages runs on the plain code: the fast path failed")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_is_off_by_a_hundredth_steps_aside(fault, monkeypatch, caplog):
    owner, name, place, algorithm, options, stage = FAULTS[fault]
    eager = train(algorithm, "eager", **options)
    monkeypatch.setattr(owner, name, scaled(getattr(owner, name), place))
    trainer = train(algorithm, **options)
    (note,) = [note for note in trainer.backend_notes if note.startswith(stage)]
    assert "failed its self-check" in note
    assert caplog.messages.count(note) == 1
    for role in ("actor", "critic"):
        ours, theirs = (snapshot(getattr(each.agent, role)) for each in (trainer, eager))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_the_tolerance_follows_a_precision_that_is_set_for_cuda_alone(precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        verdicts = [agree(torch.ones(2), torch.ones(2) + error) for error in (5e-4, 5e-3, 5e-2)]
    finally:
        matmul.fp32_precision = before
    assert verdicts == [True, precision == "tf32", False]


def test_a_wide_network_gets_a_tanh_that_is_right_or_none(monkeypatch):
    network, x = make_actor(Toy(), hidden=(200,)).network, 3 * torch.randn(1, 200, 3)

    def derivatives(backend):
        with using(backend):
            first = torch.autograd.grad(network(x)[0].sum(), weight, create_graph=True)[0]
        return first, torch.autograd.grad(first.square().sum(), weight)[0]

    weight, sound, faulty = network.layers[0].weight, Backend(), Backend()
    torch.testing.assert_close(derivatives(sound), derivatives(Backend(is_eager=True)))
    assert sound.name(x.device) == "numba"
    monkeypatch.setattr(outputs, "write_tanh", scaled(outputs.write_tanh, -1))
    derivatives(faulty)
    assert "failed its self-check" in faulty.notes[0]


def test_a_kernel_that_raises_steps_aside(monkeypatch):
    monkeypatch.setattr(descent, "run_epoch", lambda *_: 1 / 0)
    assert "self-check raised ZeroDivisionError" in train(PPO).backend_notes[0]


@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_the_check_leaves_no_trace(algorithm, monkeypatch):
    def state():
        saved = train(algorithm, memory="lstm").state_dict()
        agent = saved["agent"]
        return saved["random"], agent["actor"], agent["critic"], agent["optimizers"][0]["state"]

    checked = state()
    monkeypatch.setattr(choice, "difference", lambda *_: None)
    torch.testing.assert_close(checked, state(), atol=0, rtol=0)


def test_it_checks_again_after_a_change_of_shape_and_not_otherwise(monkeypatch):
    checks, difference = [], choice.difference
    monkeypatch.setattr(choice, "difference", lambda *a: checks.append(a) or difference(*a))
    trainer = train(PPO)
    first, iterations = len(checks), trainer.iterate(1e6)
    next(iterations)
    assert len(checks) == first > 0
    trainer.remove_units((4, 3), critic=True)
    next(iterations)
    assert {type(path) for path, _ in checks[first:]} == {type(path) for path, _ in checks[:first]}


@settings(max_examples=12)
@given(
    hidden=st.lists(st.integers(1, 128), max_size=3),
    activation=st.sampled_from(["tanh", "relu"]),
    algorithm=st.sampled_from([PPO, TRPO]),
    memory=st.booleans(),
    discrete=st.booleans(),
)
def test_sound_kernels_raise_no_alarm(hidden, activation, algorithm, memory, discrete):
    env = Toy(64, discrete)
    options = {"hidden": hidden, "activation": activation}
    options["memory"] = "lstm" if memory and hidden else None
    agent = algorithm(make_actor(env, **options), make_critic(env, **options))
    trainer = Trainer(agent, env, frames_per_batch=512)
    next(trainer.iterate(512))
    assert (trainer.backend, trainer.backend_notes) == ("numba", [])


WITHOUT_NUMBA = """
import sys
from sparsefly.training import main

open("numba.py", "w").write("open('imported', 'w'); raise ImportError('not here')")
sys.path.insert(0, ".")  # for workers too
short = "env.num_envs=8 frames_per_batch=512 total_frames=1024 eval_episodes=2 device=cpu"
for line in sys.argv[1:]:
    assert main(["train", "tracking.enabled=false", *short.split(), *line.split()]) == 0
"""


def run_without_numba(folder, *lines):
    command = [sys.executable, "-c", WITHOUT_NUMBA, *lines]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
def test_eager_never_imports_numba(tmp_path):
    lines = [
        "agent=sparse_ppo actor.execution=sparse",
        "agent=sparse_lstm_trpo env=homing collector=multi_sync",
        "agent=connectome_ppo",
        "agent=online_ac env=gym env.id=CartPole-v1",
    ]
    output = run_without_numba(tmp_path, *(f"backend=eager {line}" for line in lines))
    assert output.count("Backend: eager on cpu") == len(lines)
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_a_default_run_goes_on_where_numba_cannot_be_loaded(tmp_path):
    assert "its kernels can't be loaded (not here)" in run_without_numba(tmp_path, "agent=ppo")
    assert (tmp_path / "imported").exists()


def test_a_kernel_that_forgets_earlier_steps_steps_aside(monkeypatch):
    run = descent.run_epoch
    monkeypatch.setattr(descent, "run_epoch", lambda *a: run(*a[:5], min(a[5], 1), *a[6:]))
    assert "failed its self-check" in train(PPO).backend_notes[0]


def test_acting_is_compiled_outside_a_trainer_too():
    backend = Backend()
    with using(backend):
        assert networks(Toy())[0].shortcut().on_arrays
    assert not backend.notes
