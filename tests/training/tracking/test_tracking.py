import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from run_cases import (
    BATCH,
    empty_store,
    forked,
    local_run,
    skip_pictures,
    small_trainer,
    train,
    wait_until,
)

from sparsefly.training import load_policy, read_metrics, send_run
from sparsefly.training.runs.folder import read_json
from sparsefly.training.tracking import spare_time, tracker
from sparsefly.training.tracking.destination import Destination
from sparsefly.training.tracking.tracker import resolve_uri


def client_of(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


def assert_has_every_row_once(client, run_id, folder):
    logged = sorted((m.step, m.value) for m in client.get_metric_history(run_id, "agent/grad_norm"))
    assert logged == [(row["frames"], row["agent/grad_norm"]) for row in read_metrics(folder)]


def assert_model_acts_like_the_policy(summary, folder, trainer):
    import mlflow.pyfunc

    observation = torch.randn(3, *trainer.env.task.observation_shape)
    actions = mlflow.pyfunc.load_model(summary["mlflow_model_uri"]).predict(observation.numpy())
    expected = load_policy(folder).network(observation[None])[0][0, :, : actions.shape[1]]
    np.testing.assert_allclose(actions, expected.detach(), atol=1e-6)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_a_run_reaches_the_local_store(tmp_path, monkeypatch):
    home = tmp_path / "é 90%"
    home.mkdir()
    monkeypatch.chdir(home)
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "First", "--allow-empty"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    config = {"agent": {"rate": 0.1, "odd[key]": "x://me:secret@y"}, "total_frames": 64}

    trainer, options = small_trainer(), {"config": config, "tags": {"group": 7}, "eval_episodes": 2}
    run = train(local_run(trainer, "run", tracking=True, **options), 3)
    assert (home / "mlflow.db").exists()
    client, summary = client_of(run.tracking_uri), run.summary
    run_id = summary["mlflow_run_id"]
    (logged,) = client.search_runs([client.get_experiment_by_name("sparsefly").experiment_id])
    assert (logged.info.run_id, logged.info.status) == (run_id, "FINISHED")
    assert logged.data.params == {
        "agent.rate": "0.1",
        "agent.odd_key_": "x://me@y",
        "total_frames": "64",
    }
    assert logged.data.tags.items() >= {
        ("group", "7"),
        ("version.torch", torch.__version__),
        ("mlflow.source.git.commit", commit),
    }
    assert logged.data.metrics["eval_return"] == summary["eval_return"]
    assert logged.data.metrics["area_return"] == summary["area_return"]
    assert_has_every_row_once(client, run_id, run.path)
    assert {artifact.path for artifact in client.list_artifacts(run_id)} >= {
        "config.yaml",
        "policy.safetensors",
        "learning_curve.png",
        "flights.png",
        "summary.json",
    }
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.tracking_uri)
    assert_model_acts_like_the_policy(summary, run.path, trainer)
    assert list(tmp_path.iterdir()) == [home]
    assert not [*tmp_path.rglob("*.pkl"), *tmp_path.rglob("*.pt*")]


@pytest.mark.slow
def test_a_run_whose_creation_was_never_noted_is_not_made_twice(tmp_path, monkeypatch):
    from sparsefly.training.tracking import mirror as mlflow_mirror

    def lost(*_):
        raise ConnectionError

    uri, folder = f"sqlite:///{tmp_path}/mlflow.db", tmp_path / "run"
    skip_pictures(monkeypatch)
    (tmp_path / "mlflow.db").write_bytes(empty_store())
    train(local_run(small_trainer(), folder), 2)
    with monkeypatch.context() as patch:
        patch.setattr(mlflow_mirror, "write_json", lost)
        with pytest.raises(ConnectionError):
            mlflow_mirror.Mirror(uri, folder, Destination()).send_progress()
    mlflow_mirror.Mirror(uri, folder, Destination()).send_ending()
    client = client_of(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("sparsefly").experiment_id])
    assert_has_every_row_once(client, run.info.run_id, folder)


@pytest.mark.slow
def test_figures_that_come_after_the_sender_has_looked_reach_mlflow(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    (tmp_path / "mlflow.db").write_bytes(empty_store())
    run = local_run(small_trainer(), tmp_path / "run", tracking=f"sqlite:///{tmp_path}/mlflow.db")
    for stats in run.iterate(9 * BATCH):
        if stats.iteration == 2:  # its row is in the file, without the figure
            wait_until(lambda: read_json(run.path / "mlflow.json").get("frames"))
        stats.metrics["mine"] = stats.iteration / 2
        if stats.iteration == 3:
            break
    logged = client_of(run.tracking_uri).get_metric_history(run.summary["mlflow_run_id"], "mine")
    assert sorted((m.step, m.value) for m in logged) == [(n * BATCH, n / 2) for n in (1, 2, 3)]


def test_an_ending_that_takes_too_long_is_called_so(tmp_path, monkeypatch, caplog):
    skip_pictures(monkeypatch)
    monkeypatch.setattr(tracker, "_ENDING_SECONDS", 0)
    train(local_run(small_trainer(), tmp_path / "run", tracking=f"sqlite:///{tmp_path}/a.db"), 1)
    assert "has not got all of this run: sending took more than 0 s" in caplog.text


def test_the_environment_names_the_default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:////data/runs.db")
    assert resolve_uri(True, tmp_path) == "sqlite:////data/runs.db"
    assert resolve_uri("sqlite:////mine.db", tmp_path) == "sqlite:////mine.db"
    assert resolve_uri(False, tmp_path) is None


def test_a_store_that_cannot_be_used_is_refused_at_once(tmp_path):
    notes, trainer = tmp_path / "notes.txt", small_trainer()
    notes.write_text("not a database")
    for uri, message in (
        (
            f"http://me:secret@127.0.0.1:{free_port()}",
            r"at http://me@127.* can't be used.* refused",
        ),
        (f"sqlite:///{notes}", "not a SQLite file"),
        (f"sqlite:///{notes}/mlflow.db", "can't be written"),
    ):
        with pytest.raises((OSError, ValueError), match=message):
            local_run(trainer, tmp_path / "run", tracking=uri)
        assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text() == "not a database"


@given(st.text("./a -_:é%[\n\\😀", max_size=8) | st.text("./a ", max_size=6))
@example("a/" * 200)
def test_every_name_becomes_one_that_mlflow_takes(name):
    from mlflow.utils.validation import _validate_metric

    from sparsefly.training.tracking.mirror import legal_name

    _validate_metric(legal_name(name), 1.0, 0, 0)
    assert legal_name("sparsity/actor.layers.0.weight") == "sparsity/actor.layers.0.weight"


@pytest.mark.slow
def test_a_server_that_never_replies_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(tracker.CLIENT_DEFAULTS, "MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="timed out"):
            local_run(small_trainer(), tmp_path / "run", tracking=uri)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_eight_first_runs_share_a_new_store_and_every_ending_is_true(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    uri = f"sqlite:///{tmp_path}/new/mlflow.db"
    list(small_trainer().iterate(BATCH))  # or each fork loads and checks the kernels

    def work(name):
        with local_run(small_trainer(), tmp_path / name, tracking=uri, config={"n": 3}) as run:
            for stats in run.iterate(3 * BATCH):
                if stats.iteration == 2 and name == "FAILED":
                    raise RuntimeError("on purpose")
                if stats.iteration == 2 and name == "KILLED":
                    os.kill(os.getpid(), signal.SIGKILL)

    for names in ([f"FINISHED-{index}" for index in range(8)], ["FAILED", "KILLED"]):
        for process in [forked(work, name) for name in names]:
            process.join()
    client = client_of(uri)
    experiments = {each.name: each.experiment_id for each in client.search_experiments()}
    assert experiments.keys() == {"Default", "sparsefly"}

    def runs():
        return client.search_runs([experiments["sparsefly"]])

    wait_until(lambda: sum(run.info.status != "RUNNING" for run in runs()) == 10)
    for run in runs():
        assert run.info.run_name.startswith(run.info.status)
        assert_has_every_row_once(client, run.info.run_id, tmp_path / run.info.run_name)

    # A resumed run finds its store from anywhere, and goes on as the same MLflow run.
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    (killed,) = (run.info.run_id for run in runs() if run.info.status == "KILLED")
    options = {"tracking": True, "resume": True, "config": {"n": 5}}
    resumed = train(local_run(small_trainer(), tmp_path / "KILLED", **options), 3)
    logged = client.get_run(resumed.summary["mlflow_run_id"])
    assert (logged.info.run_id, logged.info.status, len(runs())) == (killed, "FINISHED", 10)
    assert (logged.data.params["n"], logged.data.tags["resumed.n"]) == ("3", "5")
    assert_has_every_row_once(client, killed, resumed.path)
    assert not list(Path.cwd().iterdir())


@contextmanager
def server(folder, port):
    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--workers", "1"]
    command += ["--port", str(port), "--backend-store-uri", f"sqlite:///{folder}/server.db"]
    settings = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(command, cwd=folder, env=settings, start_new_session=True)
    try:
        wait_until(is_up)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_training_outlives_a_real_server_and_the_rest_is_sent_later(tmp_path, monkeypatch, caplog):
    port, folder, trainer = free_port(), tmp_path / "run", small_trainer()
    uri = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    skip_pictures(monkeypatch)
    (tmp_path / "server.db").write_bytes(empty_store())

    def has_sent(iterations):
        return lambda: read_json(folder / "mlflow.json").get("frames") == iterations * BATCH

    with server(tmp_path, port):
        run = local_run(trainer, folder, tracking=True, eval_episodes=2)
        loop = run.iterate(60 * BATCH)
        next(loop), next(loop)  # the last row is held back
        wait_until(has_sent(1))
    next(loop)
    wait_until(lambda: "Metrics stay in the run's folder" in caplog.text)
    with server(tmp_path, port):
        wait_until(has_sent(2))
    list(loop)
    assert run.summary["status"] == "finished"
    assert "has not got all of this run" in caplog.text

    with server(tmp_path, port):
        run_id, client = send_run(folder), client_of(uri)
        assert run_id == run.summary["mlflow_run_id"]
        assert client.get_run(run_id).info.status == "FINISHED"
        assert_has_every_row_once(client, run_id, folder)
        assert_model_acts_like_the_policy(read_json(folder / "summary.json"), folder, trainer)


@pytest.fixture
def busy_machine(tmp_path):
    """One core for this process and its children, which another program never leaves."""
    if sys.platform != "linux":
        pytest.skip("only Linux has an idle priority")
    list(small_trainer().iterate(BATCH))  # or a sender starves while the kernels compile
    (tmp_path / "mlflow.db").write_bytes(empty_store())
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        psutil.Process(busy.pid).nice(7)  # leaves an idle process 1% of the core, and others 80%
        yield
        busy.kill()
    os.sched_setaffinity(0, cores)


def begin_with_an_idle_sender(folder):
    run = local_run(small_trainer(), folder / "run", tracking=f"sqlite:///{folder}/mlflow.db")
    loop, sender = run.iterate(3 * BATCH), run._tracker._process
    next(loop), next(loop)  # the last row is held back
    wait_until(lambda: os.sched_getscheduler(sender.pid) == os.SCHED_IDLE, 30)
    return run, loop, sender


def assert_arrived(folder, status):
    client = client_of(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("sparsefly").experiment_id])
    assert run.info.status == status
    assert_has_every_row_once(client, run.info.run_id, folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize("is_short", [False, True])
def test_a_run_reaches_mlflow_on_a_busy_machine(tmp_path, monkeypatch, busy_machine, is_short):
    skip_pictures(monkeypatch)
    run, loop, starved = begin_with_an_idle_sender(tmp_path)
    if not is_short:  # else it ends before the sender is seen to starve
        wait_until(lambda: read_json(run.path / "mlflow.json").get("frames") == BATCH)
        assert os.sched_getscheduler(run._tracker._process.pid) == os.SCHED_OTHER
    list(loop)
    assert starved.returncode == -signal.SIGKILL
    assert_arrived(tmp_path, "FINISHED")


@pytest.mark.slow
def test_a_killed_run_is_reported_on_a_busy_machine(tmp_path, busy_machine):
    def work():
        _run, _loop, sender = begin_with_an_idle_sender(tmp_path)
        (tmp_path / "pid").write_text(str(sender.pid))
        os.kill(os.getpid(), signal.SIGKILL)

    forked(work).join()
    orphan = psutil.Process(int((tmp_path / "pid").read_text()))
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: orphan.status() == psutil.STATUS_ZOMBIE)
    assert_arrived(tmp_path, "KILLED")


@pytest.mark.parametrize(
    ("states", "share", "starves"),
    [
        (["running"], 0.01, True),
        (["running"], 0.2, False),
        (["sleeping"], 0.0, False),
        (["running"] * 4 + ["sleeping"], 0.01, False),
    ],
)
def test_only_a_sender_that_wants_time_and_gets_none_starves(monkeypatch, states, share, starves):
    naps, alarms, looks = [], [], iter([*states * 40, "zombie"])
    monkeypatch.setattr(spare_time, "time", SimpleNamespace(sleep=naps.append))
    process = SimpleNamespace(status=looks.__next__, cpu_times=lambda: (share * sum(naps), 0))
    spare_time._watch(process, lambda: alarms.append(sum(naps)))
    assert alarms == ([2.0] if starves else [])  # seconds, as the manual says
