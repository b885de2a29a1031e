import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from run_cases import local_run, small_trainer, train

from sparsefly.agents import GradualPruning
from sparsefly.envs import make_env
from sparsefly.training import read_config
from sparsefly.training.cli.compare_plot import Curve, aligned
from sparsefly.training.runs.folder import FORMAT


def write_run(name, score, seed, agent="ppo", status="finished", **settings):
    (folder := Path("runs", name)).mkdir(parents=True)
    config = {"agent": {"name": agent, "clip": len(agent)}, "seed": seed, **settings}
    (folder / "run.json").write_text(json.dumps({"format": FORMAT}))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "summary.json").write_text(json.dumps({"status": status, "eval_return": score}))
    rows = (
        {"frames": 10 * t, "episodes": 1, "episode_return": (score or 0) * t} for t in (1, 2, 3)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_runs_are_grouped_by_config_and_outliers_trimmed(sparsefly):
    for seed, score in enumerate([-1000, 1, 2, 3, 4, 9, 50, 1000]):
        write_run(f"a/{seed}", score, seed, threads=seed, tracking={"tags": {"n": seed}})
    write_run("b", 7, 0, agent="trpo")
    write_run("c", 8, 0, agent="trpo", note="$\\bad$\n")
    result = sparsefly("compare runs runs/a --json --plot out/plot.png")
    ppo, trpo, noted = json.loads(result.out)
    assert (ppo["config"], len(ppo["runs"]), ppo["value"]) == ("agent=ppo", 8, 4.5)
    assert ppo["low"] < 4.5 < ppo["high"]
    assert (trpo["config"], trpo["value"], trpo["low"]) == ("agent=trpo", 7, None)
    assert noted["config"] == "agent=trpo note=$\\bad$\n"
    assert Image.open("out/plot.png").format == "PNG"
    lines = sparsefly("compare runs").out.splitlines()
    assert (len(lines), lines[-1]) == (7, "These rows also differ in agent.clip.")


def test_unusable_runs_are_skipped_aloud(sparsefly):
    write_run("a", 1, 0)
    write_run("again", 100, 0)
    write_run("killed", 100, 1, status="killed")
    write_run("damaged", 100, 2)
    write_run("unscored", None, 3)
    Path("runs/damaged/summary.json").write_text("{")
    result = sparsefly("compare runs --json")
    assert [row["value"] for row in json.loads(result.out)] == [1]
    assert result.err.count("Skipped") == 4


def test_a_real_run_and_bad_input(sparsefly, trained):
    assert "env=plume agent=sparse_ppo" in sparsefly(f"compare {trained} --metric frames").out
    assert "Did you mean eval_return" in sparsefly(f"compare {trained} --metric eval_retrun").err
    assert "holds no run" in sparsefly("compare .").err


def test_curves_are_aligned_on_the_frames_they_share():
    frames = [np.arange(10, 101, 10), np.arange(25, 201, 25)]
    grid, values = aligned([Curve(x, 2.0 * x, np.ones(len(x))) for x in frames])
    assert (grid[0], grid[-1]) == (25, 100)
    assert values == pytest.approx(np.stack([2 * grid] * 2))


def test_groups_come_in_the_order_of_their_settings(sparsefly):
    widths = [[8], [16], [16, 4], [128]]
    for job, (rate, hidden) in enumerate(product([0.01, 3e-4, 1e-3], widths)):
        write_run(f"{job}-job", job, 0, rate=rate, hidden=hidden)
    rows = json.loads(sparsefly("compare runs --json").out)
    assert [row["value"] for row in rows] == [4, 8, 0, 5, 9, 1, 6, 10, 2, 7, 11, 3]


def test_the_counted_sparsity_is_listed_and_json_has_no_nan(sparsefly):
    write_run("a", 1, 0, sparsity=0.9)
    write_run("b", 1, 0, sparsity=0.5)
    summary = {"status": "finished", "eval_return": 1, "actor_sparsity": 0.0}
    Path("runs/a/summary.json").write_text(json.dumps(summary))
    rows = json.loads(sparsefly("compare runs --json").out)
    assert [row["actor_sparsity"] for row in rows] == [None, 0]
    assert sparsefly("compare runs").out.splitlines()[2].split()[::3] == ["sparsity=0.9", "0.00"]


@pytest.mark.parametrize("config", [None, {"note": "same"}])
def test_runs_from_python_are_grouped_by_their_own_settings(sparsefly, no_pictures, config):
    kinds = [
        {},
        {"options": {"learning_rate": 0.01}},
        {"options": {"clip": 0.1}},
        {"options": {"delay": 1}},
        {"actor": {"hidden": (8, 4)}},
        {"actor": {"sparsity": 0.5}},
        {"critic": {"activation": "relu"}},
        {"schedules": [GradualPruning(0.5)]},
        {"schedules": [GradualPruning(0.6)]},
        {"task": make_env("hover", num_envs=4, episode_steps=12, pulses=0)},
    ]
    for seed, kind in enumerate([*kinds, kinds[5]]):
        train(local_run(small_trainer(seed, **kind), f"runs/{seed}", config=config), 1)
    rows = json.loads(sparsefly("compare runs --json --metric frames").out)
    expected = [[f"runs/{seed}"] for seed in range(10) if seed != 5] + [["runs/5", "runs/10"]]
    assert sorted(row["runs"] for row in rows) == sorted(expected)
    assert len([row for row in rows if "agent.learning_rate=0.01" in row["config"]]) == 1


def test_a_label_shows_only_the_layers_that_differ(sparsefly, no_pictures):
    for name in ("plain", "frozen", "relu"):
        activation = "relu" if name == "relu" else "tanh"
        trainer = small_trainer(actor={"activation": activation}, backend="eager")
        trainer.agent.critic.network.layers[0].bias.requires_grad_(name != "frozen")
        train(local_run(trainer, f"runs/{name}"), 1)
    rows = json.loads(sparsefly("compare runs --json --metric frames").out)
    assert {Path(*row["runs"]).name: row["config"] for row in rows} == {
        "plain": "actor.layers=[Tanh(), Tanh(), ...]",
        "frozen": "actor.layers=[Tanh(), Tanh(), ...] critic.frozen=['module.layers.0.bias']",
        "relu": "actor.layers=[ReLU(inplace=False), ReLU(inplace=False), ...]",
    }


def test_a_run_that_is_older_than_a_key_joins_those_with_its_default(sparsefly, trained):
    older, config = shutil.copytree(trained, Path("older")), read_config(trained) | {"seed": 4}
    del config["agent"]["lag"]
    (older / "config.yaml").write_text(yaml.safe_dump(config))
    (group,) = json.loads(sparsefly(f"compare {trained} older --json").out)
    assert len(group["runs"]) == 2
