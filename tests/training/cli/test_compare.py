import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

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
    assert len(sparsefly("compare runs").out.splitlines()) == 6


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
