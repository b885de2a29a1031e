import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

from sparsefly.training import load_policy, read_config
from sparsefly.training.config.experiment import build_env
from sparsefly.training.export import largest_error
from sparsefly.training.policy_step import PolicyStep

pytestmark = pytest.mark.usefixtures("no_pictures")
TINY = "env.num_envs=4 frames_per_batch=32 total_frames=96 eval_episodes=0 tracking.enabled=false"


def assert_replays_a_rollout(step, folder):
    """The exported step is fed its own state, and must choose the actions of a real rollout."""
    policy, env = load_policy(folder), build_env(read_config(folder), num_envs=3)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        rollout = env.rollout(5, policy)
    state = [value.numpy() for value in policy.initial_state(3).values()]
    for now in rollout.unbind(1):
        action, *state = step(now["observation"].contiguous().numpy(), *state)
        np.testing.assert_allclose(action, now["action"], rtol=1e-3, atol=1e-6)


def test_a_torch_program_holds_the_normaliser_and_the_state(sparsefly):
    assert sparsefly(f"train agent=sparse_lstm_trpo {TINY} run_dir=run").status == 0
    result = sparsefly("export run --format torch --output out")
    assert "next_recurrent_state_c" in result.out
    program = torch.export.load("out/policy.pt2").module()
    assert_replays_a_rollout(lambda *x: [y.numpy() for y in program(*map(torch.tensor, x))], "run")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_is_checked_if_there_is_a_compiler(sparsefly, trained, monkeypatch):
    assert "matches the policy" in sparsefly(f"export {trained} --format c --output run").out
    monkeypatch.setenv("PATH", "")
    assert "was not run" in sparsefly(f"export {trained} --format c --output unrun").out
    for name in "policy.c", "policy.h":
        assert Path("run", name).read_bytes() == Path("unrun", name).read_bytes()


def test_the_check_notices_a_wrong_model(trained):
    step = PolicyStep(load_policy(trained))
    assert largest_error(step, lambda observation: [torch.ones(len(observation), 2)]) > 0.1


def test_a_missing_run_or_extra_is_named(sparsefly, trained, monkeypatch):
    assert "holds no policy" in sparsefly("export absent --format torch").err
    monkeypatch.setattr("sparsefly.training.export.find_spec", lambda name: None)
    assert "export extra" in sparsefly(f"export {trained}").err
    assert not (trained / "export").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "agent=lstm_ppo env=gym env.id=CartPole-v1",
        "env=fixation actor.channels=[4] actor.execution=sparse",
        "agent=connectome_ppo connectome.form=recurrent",
    ],
)
def test_onnx_runtime_replays_a_rollout(sparsefly, line):
    runtime = pytest.importorskip("onnxruntime")
    assert sparsefly(f"train {line} {TINY} run_dir=run").status == 0
    result = sparsefly("export run --format onnx")
    assert result.status == 0, result.err
    session = runtime.InferenceSession("run/export/policy.onnx")
    names = [each.name for each in session.get_inputs()]
    assert_replays_a_rollout(lambda *x: session.run(None, dict(zip(names, x, strict=True))), "run")


@pytest.mark.slow
def test_a_torch_program_runs_alone_on_one_observation(sparsefly, trained):
    sparsefly(f"export {trained} --format torch --output .")
    Path("alone.py").write_text(
        "import sys, torch\n"
        "(action,) = torch.export.load('policy.pt2').module()(torch.zeros(1, 9))\n"
        "assert action.shape == (1, 2) and not {'sparsefly', 'torchrl'} & set(sys.modules)\n"
    )
    assert subprocess.run([sys.executable, "alone.py"]).returncode == 0
