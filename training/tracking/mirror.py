"""Copies a run's folder to MLflow. The folder notes how far that has come, so any try can fail."""

import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import distribution, version
from itertools import islice
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from sqlalchemy.engine import URL

from ..runs import folder as files
from ..runs.folder import read_config, read_json, read_record, scan_metrics, write_json
from .tracker import locate, without_passwords

_ROWS_AT_ONCE, _LONGEST_NAME, _LONGEST_VALUE = 100, 240, 6000
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}  # any other ending is KILLED
# Without this, the UI opens an experiment in its view for language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_NOT_METRICS = ("frames", "iteration", "timestamp")


class Mirror:
    def __init__(self, uri: str, folder: Path, experiment: str) -> None:
        self._uri, self._folder, self._experiment = uri, folder, experiment
        self._offset = 0  # in the metrics file

    def connect(self) -> tuple[MlflowClient, str]:
        """The client and the experiment's id."""
        file = locate(self._uri)[1]
        if file is None:
            client = MlflowClient(self._uri)
            return client, _experiment_id(client, self._experiment, None)
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):  # processes that build one SQLite store together break it
            if not (file.exists() and file.stat().st_size):
                files.write_atomically(file, _empty_store())
            client, artifacts = MlflowClient(self._uri), (file.parent / "mlruns").as_uri()
            return client, _experiment_id(client, self._experiment, artifacts)

    def send_progress(self, has_ended: bool = False) -> None:
        """Send the rows that are new. MLflow can't forget, so it keeps its first row for a step."""
        # The loop body may still add to the last row. Those before it are final when read again.
        run_id, rows = self._link["run_id"], scan_metrics(self._folder, self._offset)
        count = None if has_ended else max(sum(1 for _ in rows) - 1, 0)
        final = islice(scan_metrics(self._folder, self._offset), count)
        while block := list(islice(final, _ROWS_AT_ONCE)):
            if new := [row for row, _ in block if row["frames"] > self._link["frames"]]:
                self._client.log_batch(run_id, [each for row in new for each in _metrics(row)])
                self._note(frames=new[-1]["frames"])
            _, self._offset = block[-1]

    def rehearse_ending(self) -> None:
        """MLflow's first model makes it scan every installed package, which is best done early."""
        with suppress(Exception), tempfile.TemporaryDirectory() as folder:
            self._save_model(folder)

    def send_ending(self) -> None:
        """A run with no summary was killed before it could write one."""
        self.send_progress(has_ended=True)
        client, run_id = self._client, self._link["run_id"]
        summary = read_json(self._folder / files.SUMMARY)
        try:
            for name in (files.POLICY, files.CURVE, files.FLIGHTS, files.MASKS):
                if (self._folder / name).exists():
                    client.log_artifact(run_id, str(self._folder / name))
            if summary:
                self._send_summary(summary)
        finally:
            client.set_terminated(run_id, _STATUSES.get(summary.get("status", ""), "KILLED"))

    @cached_property
    def _client(self) -> MlflowClient:
        return self.connect()[0]

    @cached_property
    def _link(self) -> dict[str, Any]:
        """Open the MLflow run, which is a new one unless this store has it already."""
        (client, experiment_id), uri = self.connect(), without_passwords(self._uri)
        record, link = read_record(self._folder), read_json(self._folder / files.MLFLOW_LINK)
        if link.get("uri") != uri or not _has_run(client, link["run_id"]):
            run_id = _new_run(client, experiment_id, round(record["started"] * 1000), self._folder)
            link = {"uri": uri, "run_id": run_id, "frames": 0}
            write_json(self._folder / files.MLFLOW_LINK, link)
        run_id, config = link["run_id"], read_config(self._folder)
        client.update_run(run_id, "RUNNING")
        logged, params = client.get_run(run_id).data.params, dict(_flattened(config))
        new = [Param(key, value) for key, value in params.items() if key not in logged]
        # MLflow refuses to change a parameter.
        changed = {f"resumed.{k}": v for k, v in params.items() if logged.get(k, v) != v}
        tags = [RunTag(*tag) for tag in (_tags(record, self._folder) | changed).items()]
        client.log_batch(run_id, params=new, tags=tags)
        client.log_text(run_id, without_passwords(files.config_text(config)), files.CONFIG)
        return link

    def _note(self, **progress: Any) -> None:
        self._link.update(progress)
        write_json(self._folder / files.MLFLOW_LINK, self._link)

    def _send_summary(self, summary: dict[str, Any]) -> None:
        run_id, frames = self._link["run_id"], summary["frames"]
        if summary["eval_return"] is not None and self._link.get("scored_frames") != frames:
            scores = {key: summary[key] for key in ("frames", "eval_return", "eval_success")}
            model_id = self._send_model(frames) if summary["standalone_policy"] else None
            self._client.log_batch(run_id, _metrics(scores | {"timestamp": time.time()}, model_id))
            self._note(scored_frames=frames, model_uri=model_id and f"models:/{model_id}")
        summary = summary | files.mlflow_entries(self._link)
        self._client.log_dict(run_id, summary, files.SUMMARY)
        for name in summary.keys() & {"backend", "device"}:
            self._client.set_tag(run_id, name, summary[name])
        ending = ": ".join(filter(None, [summary["status"], summary["error"]]))
        self._client.set_tag(run_id, "ending", ending[:_LONGEST_VALUE])

    def _save_model(self, folder: str) -> None:
        mlflow.pyfunc.save_model(
            folder,
            loader_module="sparsefly.training.mlflow_model",
            data_path=str(self._folder / files.POLICY),
            pip_requirements=_requirements(),
        )

    def _send_model(self, frames: int) -> str:
        client, run_id = self._client, self._link["run_id"]
        experiment_id = client.get_run(run_id).info.experiment_id
        with tempfile.TemporaryDirectory() as folder:
            self._save_model(folder)
            model_id = client.create_logged_model(experiment_id, "policy", run_id).model_id
            client.log_model_artifacts(model_id, folder)
        client.finalize_logged_model(model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(model_id, frames)])
        return model_id


def legal_name(name: object) -> str:
    """One name that MLflow refuses would lose a whole batch."""
    parts = re.sub(r"[^\w.\- /]", "_", str(name))[:_LONGEST_NAME].split("/")
    return "/".join(re.sub(r"^\.", "_", part) for part in parts if part) or "_"


def _empty_store() -> bytes:
    """Built aside, since a process that is killed while building a store leaves a broken one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, "mlflow.db")
        MlflowClient(URL.create("sqlite", database=file.as_posix()).render_as_string())
        return file.read_bytes()


def _experiment_id(client: MlflowClient, name: str, artifacts: str | None) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client.create_experiment(name, artifacts, _EXPERIMENT_TAGS)
        except MlflowException:
            if (experiment := client.get_experiment_by_name(name)) is None:  # else a race was lost
                raise
    if experiment.lifecycle_stage != "active":
        raise ValueError(f"the experiment {name!r} was deleted: restore it or choose another")
    return experiment.experiment_id


def _new_run(client: MlflowClient, experiment_id: str, started: int, folder: Path) -> str:
    """An earlier try may have made the run, and then been killed or lost the reply."""
    for run in client.search_runs([experiment_id], f"attributes.start_time = {started}"):
        if run.data.tags.get("run_dir") == str(folder) and "ending" not in run.data.tags:
            return run.info.run_id
    tags = {"run_dir": str(folder)}
    return client.create_run(experiment_id, started, tags, folder.name).info.run_id


def _has_run(client: MlflowClient, run_id: str) -> bool:
    try:
        return client.get_run(run_id).info.lifecycle_stage == "active"
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return False
        raise


def _metrics(row: Mapping[str, Any], model_id: str | None = None) -> list[Metric]:
    return [
        Metric(legal_name(name), value, round(row["timestamp"] * 1000), row["frames"], model_id)
        for name, value in row.items()
        if isinstance(value, int | float) and name not in _NOT_METRICS
    ]


def _flattened(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield legal_name(f"{prefix}{key}"), without_passwords(str(value))[:_LONGEST_VALUE]


def _tags(record: Mapping[str, Any], folder: Path) -> dict[str, str]:
    tags = {"run_dir": str(folder), "mlflow.source.name": record["program"]}
    tags |= {"mlflow.source.type": "LOCAL", "mlflow.user": record["user"], "ending": "not yet"}
    if git := record["git"]:
        tags |= {"mlflow.source.git.commit": git["commit"], "git.dirty": str(git["dirty"])}
    tags.update(_flattened(record["versions"], "version."))
    return tags | dict(_flattened(record["tags"]))


def _requirements() -> list[str]:
    """Sparsefly is named by where it was installed from, if that was not an index."""
    origin = json.loads(distribution("sparsefly").read_text("direct_url.json") or "{}")
    source = f"=={version('sparsefly')}"
    if vcs := origin.get("vcs_info"):
        source = f" @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif origin:
        source = f" @ {origin['url']}"
    pins = [f"{name}=={version(name).split('+')[0]}" for name in ("torch", "torchrl", "tensordict")]
    return [f"sparsefly{source}", *pins]
