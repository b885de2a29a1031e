import shlex
from types import SimpleNamespace

import pytest

from sparsefly.training.cli import main

SMALL = (
    "env.num_envs=8 frames_per_batch=128 total_frames=384 agent.minibatch_size=64 eval_episodes=4 "
    "actor.hidden=[16,16] critic.hidden=[16] tracking.enabled=false device=cpu"
)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small():
    """Overrides for a run of three short iterations."""
    return SMALL


@pytest.fixture
def sparsefly(capsys):
    def call(line):
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def no_pictures(monkeypatch):
    """A run's pictures take longer than its training does."""
    monkeypatch.setattr("sparsefly.training.runs.run.Run._draw", lambda run, evaluation: None)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run of the default agent. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert main(["train", *SMALL.split(), "seed=3", f"run_dir={folder}"]) == 0
    return folder
