"""`eval_every` scores the actor as it trains, and changes nothing else."""

import random

import gymnasium
import numpy as np
import pytest
from run_cases import BATCH, assert_identical, local_run, skip_pictures, small_trainer, train
from torchrl.envs import TransformedEnv
from toys import Toy

from sparsefly.agents import GradualPruning
from sparsefly.envs import make_env
from sparsefly.training import Trainer, evaluate, load_policy, read_metrics
from sparsefly.training.runs.plots import plot_learning_curve


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    skip_pictures(monkeypatch)


def scores(folder):
    return {r["iteration"]: r["eval/return"] for r in read_metrics(folder) if "eval/return" in r}


@pytest.mark.parametrize("memory", [None, pytest.param("lstm", marks=pytest.mark.slow)])
def test_training_is_bit_identical_also_across_a_resume(tmp_path, memory):
    settings = {"actor": {"memory": memory}, "schedules": [GradualPruning(0.5)]}
    plain, expected = small_trainer(**settings), {}
    for stats in plain.iterate(6 * BATCH):
        if stats.iteration in (3, 5, 6):
            expected[stats.iteration] = evaluate(plain.agent.actor, plain.env, episodes=3)
    expected_state = plain.state_dict() | {"seconds": 0}

    for seed, last in enumerate([3, None]):
        trainer = small_trainer(seed, **settings)
        run = local_run(trainer, tmp_path, resume=seed > 0, eval_every=80, eval_episodes=3)
        for stats in run.iterate(6 * BATCH):
            if stats.iteration == last:
                break
    assert_identical(trainer.state_dict() | {"seconds": 0}, expected_state)
    assert scores(tmp_path) == {at: result.mean_return for at, result in expected.items()}
    assert read_metrics(tmp_path)[-1]["eval/success"] == expected[6].success_rate
    lines = {line.get_label(): line for line in plot_learning_curve(tmp_path).axes[0].lines}
    assert list(lines["evaluation"].get_xdata()) == [96, 160, 192]


class Careless(gymnasium.Env):
    """Its copies share Python's and NumPy's generators."""

    observation_space = gymnasium.spaces.Box(0, 2, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.array([random.random() + np.random.rand()], np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action), random.random() < 0.3, False, {}


def test_an_env_that_draws_from_global_generators_is_not_disturbed(tmp_path):
    states = []
    for every in (None, BATCH):
        random.seed(0)
        np.random.seed(0)
        trainer = small_trainer(task=make_env(Careless, num_envs=4, seed=0), backend="eager")
        train(local_run(trainer, tmp_path / str(every), eval_every=every), 2)
        states.append(trainer.agent.state_dict())
    assert_identical(*states)
    assert len(scores(tmp_path / "32")) == 2
    assert "eval/success" not in read_metrics(tmp_path / "32")[0]


def test_the_best_checkpoint_is_the_actor_that_scored_highest(tmp_path):
    def trainer():
        return small_trainer(task=Toy(4), backend="eager", options={"learning_rate": 0.0})

    train(local_run(trainer(), tmp_path), 1)
    for resumed, stop in ((trainer(), 4), (trainer(), 6)):
        run = local_run(resumed, tmp_path, resume=True, eval_every=BATCH, eval_episodes=4)
        bias = resumed.agent.actor.network.layers[4].bias.data
        for stats in run.iterate(stop * BATCH):
            bias.fill_({2: 0.0}.get(stats.iteration, 0.9))  # what the next iteration acts with
    found = scores(tmp_path)
    best = load_policy(tmp_path / "checkpoints/best.safetensors")
    assert resumed.evaluate(episodes=4).mean_return == found[6] < max(found.values())
    resumed.agent.actor = best
    assert resumed.evaluate(episodes=4).mean_return == max(found.values())


def test_an_env_that_cannot_be_copied_is_refused_but_its_function_will_do(tmp_path):
    def make():
        return TransformedEnv(Toy(4))

    trainer = small_trainer(task=make(), backend="eager")
    with pytest.raises(ValueError, match="eval_every needs envs of its own"):
        local_run(trainer, tmp_path / "run", eval_every=BATCH)
    assert not list(tmp_path.iterdir())
    trainer = Trainer(trainer.agent, make, frames_per_batch=BATCH, backend="eager")
    train(local_run(trainer, tmp_path, eval_every=BATCH), 2)
    assert list(scores(tmp_path)) == [1, 2]


def test_an_evaluation_that_fails_loses_no_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "evaluate", lambda *_, **__: 1 / 0)
    run = local_run(small_trainer(backend="eager"), tmp_path, eval_every=2 * BATCH)
    with pytest.raises(ZeroDivisionError):
        train(run, 3)
    assert (run.summary["status"], len(read_metrics(tmp_path))) == ("failed", 2)
    assert (tmp_path / "checkpoints/000000000064.safetensors").exists()
