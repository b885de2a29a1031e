"""The MuJoCo study's controls are written out by hand, and must stay fair as the presets change."""

import runpy
from contextlib import closing
from pathlib import Path

import pytest

from sparsefly.agents import count_weights
from sparsefly.training import build_trainer, resolve
from sparsefly.training.config.files import flatten

STUDIES = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "studies.py"))
CASES = STUDIES["studies"]("")["both_sparse"]

pytestmark = pytest.mark.parametrize("task", STUDIES["MUJOCO"])


def config_of(method, task):
    return resolve([*CASES[f"ppo, {method}, {task}"].arguments.split(), "env.num_envs=1"])


def active_weights(method, task):
    trainer = build_trainer(config_of(method, task))
    with closing(trainer.env):
        return sum(count_weights(net).active for net in (trainer.agent.actor, trainer.agent.critic))


def test_the_unpruned_control_differs_in_pruning_alone(task):
    control, pruned = (flatten(config_of(method, task)) for method in ("unpruned", "90%"))
    differing = {key for key in control | pruned if control.get(key) != pruned.get(key)}
    assert {key for key in differing if not key.startswith("pruning.")} == {
        "agent.name",
        "sparsity",
    }


def test_no_sparse_pair_has_more_weights_than_its_dense_control(task):
    dense = active_weights("dense", task)
    assert 0.9 * dense < active_weights("static", task) <= dense
    for label, kept in ("90%", 0.1), ("95%", 0.05):
        assert kept * dense <= active_weights(f"narrow {label}", task) < 1.2 * kept * dense
