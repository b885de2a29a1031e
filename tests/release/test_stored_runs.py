"""Run folders and MLflow models that the release wrote open, and go on as they did there."""

import json
from pathlib import Path

import pytest
import torch
from release import probes
from release.probes import ROUNDING, sparsefly
from torch.testing import assert_close

from sparsefly.agents import Normalizer
from sparsefly.training import load_policy, read_config, read_metrics, send_run

NAMES = ("sparse_ppo", "lstm_trpo", "online_ac", "cartpole", "connectome")
each_run = pytest.mark.parametrize("name", NAMES)


def assert_holds(found, old, rel, but=()):
    """Every entry of `old` is in `found`, and has its value unless its name ends with `but`."""
    assert old.keys() <= found.keys()
    wanted = {
        key: pytest.approx(value, rel=rel, abs=1e-5) if isinstance(value, float) else value
        for key, value in old.items()
        if not key.endswith(but)
    }
    assert {key: found[key] for key in wanted} == wanted


def assert_same_figures(found, old):
    """Learning amplifies rounding, most of all through conjugate gradient."""
    for row, old_row in zip(found, old, strict=True):
        assert_holds(row, old_row, 0.01, but="cg_residual")


def assert_same_update(found, before, after):
    """Weights change little in one iteration, so the error is measured against that change."""
    assert found.keys() == after.keys()
    error = torch.cat([(found[key] - after[key]).flatten() for key in after]).norm()
    change = torch.cat([(before[key] - after[key]).flatten() for key in after]).norm()
    assert error < 0.01 * change


@each_run
def test_a_run_loads(name, expected):
    old, folder = expected["runs"][name], Path("runs", name)
    for path in (folder, *folder.rglob("*.safetensors")):
        assert_close(probes.outputs(load_policy(path), old["shape"]), old["outputs"], **ROUNDING)
    assert read_metrics(folder) == old["metrics"]
    assert probes.flatten(old["config"]).items() <= probes.flatten(read_config(folder)).items()


@each_run
def test_a_run_resumes_to_the_same_weights_and_figures(name, expected):
    old = expected["runs"][name]["resumed"]
    found = probes.resume(f"runs/{name}", expected["runs"][name]["total_frames"])
    assert_close(found["before"], old["before"], rtol=0, atol=0)
    for role in ("actor", "critic"):
        assert_same_update(found["after"][role], old["before"][role], old["after"][role])
    assert_same_figures(found["rows"], old["rows"])


@pytest.mark.slow
@each_run
def test_a_run_resumes_from_the_command_line(name, expected):
    old, folder = expected["runs"][name], Path("runs", name)
    old_summary = json.loads((folder / "summary.json").read_text())
    sparsefly(f"train resume={folder} total_frames={old['total_frames']}")

    rows, resumed = read_metrics(folder), old["resumed"]
    assert rows[:3] == old["metrics"]
    assert_same_figures(rows[3:], resumed["rows"])
    weights = probes.weights(load_policy(folder))
    assert_same_update(weights, resumed["before"]["actor"], resumed["after"]["actor"])
    summary = json.loads((folder / "summary.json").read_text())
    assert old_summary.keys() <= summary.keys()
    assert (summary["status"], summary["frames"]) == ("finished", old["total_frames"])


@pytest.mark.slow
@each_run
def test_a_runs_config_repeats_the_run(name, expected, monkeypatch):
    def with_the_releases_floor(normalizer, *shape, make=Normalizer.__init__):
        make(normalizer, *shape)
        normalizer.floor.fill_(1e-8)

    # A new run has none, which shows in its first steps if an input has hardly varied.
    monkeypatch.setattr(Normalizer, "__init__", with_the_releases_floor)
    sparsefly(f"train config=runs/{name}/config.yaml run_dir=again")
    old = [probes.figures(row) for row in expected["runs"][name]["metrics"]]
    assert_same_figures(read_metrics("again"), old)


@each_run
def test_a_run_evaluates_to_the_same_scores(name, expected):
    old = expected["runs"][name]
    found = probes.flatten(json.loads(sparsefly(old["evaluate"])))
    # The ends of a bootstrap interval depend on how the resamples are drawn.
    assert_holds(found, probes.flatten(old["scores"]), 1e-3, but=(".low", ".high"))


def test_runs_compare_as_they_did(expected):
    found = json.loads(sparsefly("compare runs --json"))
    assert len(found) == len(NAMES)
    for row, old in zip(found, expected["compare"], strict=True):
        assert_holds(row, old, 1e-6)


@pytest.mark.slow
@each_run
def test_a_run_exports(name, expected):
    import onnxruntime

    old = expected["runs"][name]
    sparsefly(f"export runs/{name} --format c")  # which compiles it and checks it
    sparsefly(f"export runs/{name}")
    session = onnxruntime.InferenceSession(f"runs/{name}/export/policy.onnx")
    program = torch.export.load(f"runs/{name}/export/policy.pt2").module()
    keys = [key for key in ("recurrent_state_h", "recurrent_state_c") if key in old["outputs"]]
    state = {key: torch.zeros_like(old["outputs"][key][0]) for key in keys}
    for t, observation in enumerate(probes.wave(3, 2, *old["shape"])):
        inputs = {"observation": observation, **state}
        state = {key: old["outputs"][key][t] for key in keys}
        wanted = [old["outputs"]["action"][t], *state.values()]
        assert_close(list(program(*inputs.values())), wanted, **ROUNDING)
        feed = {key: value.numpy() for key, value in inputs.items()}
        found = session.run(["action", *(f"next_{key}" for key in keys)], feed)
        assert_close(list(map(torch.from_numpy, found)), wanted, **ROUNDING)


@pytest.mark.parametrize(("name", "has_memory"), [("sparse_ppo", False), ("lstm_trpo", True)])
def test_a_logged_model_predicts_the_same(name, has_memory, expected):
    import mlflow

    model = mlflow.pyfunc.load_model(f"models/{name}")
    found = probes.predictions(model, expected["runs"][name]["shape"], has_memory)
    assert_close(found, expected["models"][name], **ROUNDING)


@pytest.mark.slow
def test_a_run_can_be_sent_to_mlflow(expected):
    import mlflow

    uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    send_run("runs/sparse_ppo", tracking=uri)
    summary = json.loads(Path("runs/sparse_ppo/summary.json").read_text())
    logged = mlflow.MlflowClient(uri).get_run(summary["mlflow_run_id"]).data
    assert logged.params["agent.lag"] == "1"
    assert logged.metrics["agent/kl"] == expected["runs"]["sparse_ppo"]["metrics"][-1]["agent/kl"]
