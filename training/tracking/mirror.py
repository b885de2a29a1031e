"""Copies a run's folder to MLflow. The folder notes how far that has come, so any try can fail."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from importlib.metadata import distribution, version
from itertools import islice
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.uri import resolve_uri_if_local
from sqlalchemy.engine import URL

from ..runs import folder as files
from ..runs.curves import AREAS
from ..runs.folder import read_config, read_json, read_record, scan_metrics, write_json
from .destination import DEFAULT_EXPERIMENT, Destination
from .tracker import locate, without_passwords

_ROWS_AT_ONCE, _LONGEST_NAME, _LONGEST_VALUE = 100, 240, 6000
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}  # any other ending is KILLED
# Without this, the UI opens an experiment in its view for language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_NOT_METRICS = ("frames", "iteration", "timestamp")


class Mirror:
    def __init__(self, uri: str, folder: Path, destination: Destination) -> None:
        self._given_uri, self._folder, self._wanted = uri, folder, destination
        self._offset = 0  # in the metrics file
        self._timestamp = 0.0  # of the last row that has been read
        self._has_tried_config = False

    def connect(self) -> None:
        """Raises unless the store can take this run."""
        if not self._earlier_link():
            self._place()

    def send_progress(self) -> None:
        self._send_rows(has_ended=False)
        if not self._has_tried_config:
            self._has_tried_config = True
            with suppress(Exception):  # the ending tries again, and reports it
                self._send_config()

    def rehearse_ending(self) -> None:
        """MLflow's first model makes it scan every installed package, which is best done early."""
        with suppress(Exception), tempfile.TemporaryDirectory() as folder:
            self._save_model(folder)

    def send_ending(self) -> str | None:
        """Figures go first, so that they never depend on files. Returns a notice, if any."""
        self._send_rows(has_ended=True)
        client, run_id = self._client, self._link["run_id"]
        summary = read_json(self._folder / files.SUMMARY)  # empty if the run was killed outright
        try:
            model_id, notice = self._send_results(summary) if summary else (None, None)
            try:
                self._send_artifacts(summary, model_id)
            except Exception as error:
                error.add_note("the metrics arrived, but not the artifacts")
                raise
        finally:
            if run_id != self._wanted.active_run_id:  # whoever started a run ends it
                client.set_terminated(run_id, _STATUSES.get(summary.get("status", ""), "KILLED"))
        return notice

    @cached_property
    def _uri(self) -> str:
        """A folder's is made absolute, for a run that resumes from elsewhere."""
        return str(resolve_uri_if_local(self._given_uri))

    @cached_property
    def _client(self) -> MlflowClient:
        if (file := locate(self._uri)[1]) is None:
            return MlflowClient(self._uri)
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):  # processes that build one SQLite store together break it
            if not (file.exists() and file.stat().st_size):
                files.write_atomically(file, _empty_store())
            return MlflowClient(self._uri)

    @cached_property
    def _link(self) -> dict[str, Any]:
        """Open the MLflow run, which is a new one unless this store has it already."""
        client, record = self._client, read_record(self._folder)
        if not (link := self._earlier_link()):
            link = {"uri": without_passwords(self._uri), "experiment": self._wanted.experiment}
            link |= {"run_id": self._new_run(record), "frames": 0}
            write_json(self._folder / files.MLFLOW_LINK, link)
        run_id, params = link["run_id"], dict(_flattened(read_config(self._folder)))
        client.update_run(run_id, "RUNNING")
        logged = client.get_run(run_id).data
        new = [Param(key, value) for key, value in params.items() if key not in logged.params]
        # MLflow refuses to change a parameter.
        tags = {f"resumed.{k}": v for k, v in params.items() if logged.params.get(k, v) != v}
        tags |= {key: value for key, value in _origin(record).items() if key not in logged.tags}
        tags |= {"run_dir": str(self._folder), "ending": "not yet"}
        tags.update(_flattened(record["tags"]))
        client.log_batch(run_id, params=new, tags=[RunTag(*tag) for tag in tags.items()])
        return link

    def _earlier_link(self) -> dict[str, Any] | None:
        """A run stays where it is, unless it is given another store or experiment."""
        link, name = read_json(self._folder / files.MLFLOW_LINK), self._wanted.experiment
        if link.get("uri") != without_passwords(self._uri):
            return None
        if (run := _find_run(self._client, link["run_id"])) is None:
            return None
        if name in (None, link.get("experiment")):  # though it may have been renamed in MLflow
            return link
        return link if self._experiment_id(name) == run.info.experiment_id else None

    def _place(self) -> tuple[str, Run | None]:
        """The id of the experiment, and the MLflow run that the user has given, if any."""
        client, wanted = self._client, self._wanted
        given = _find_run(client, wanted.active_run_id) if wanted.active_run_id else None
        if given is None and wanted.run_id and not (given := _find_run(client, wanted.run_id)):
            raise ValueError(f"it has no run {wanted.run_id}, which MLFLOW_RUN_ID names")
        if wanted.experiment:
            return self._experiment_id(wanted.experiment), given
        if given is not None:
            return given.info.experiment_id, given
        name = wanted.experiment_name
        if wanted.experiment_id:
            found = client.get_experiment(wanted.experiment_id).name
            if name and name != found:
                raise ValueError(
                    f"MLFLOW_EXPERIMENT_NAME is {name!r}, but MLFLOW_EXPERIMENT_ID names {found!r}"
                )
            name = found
        return self._experiment_id(name or str(DEFAULT_EXPERIMENT)), None

    def _experiment_id(self, name: str) -> str:
        client, file = self._client, locate(self._uri)[1]
        if (experiment := client.get_experiment_by_name(name)) is None:
            artifacts = file and (file.parent / "mlruns").as_uri()
            try:
                return client.create_experiment(name, artifacts, _EXPERIMENT_TAGS)
            except MlflowException:  # perhaps a race was lost
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise ValueError(f"the experiment {name!r} was deleted: restore it or choose another")
        return experiment.experiment_id

    def _new_run(self, record: Mapping[str, Any]) -> str:
        client, folder, started = self._client, self._folder, round(record["started"] * 1000)
        (experiment_id, given), tags = self._place(), {"run_dir": str(folder)}
        if given is not None:
            # One MLflow run holds one run's curves. A sweep's jobs, or a second run, are nested.
            is_shared = "sweep" in record["tags"] or "ending" in given.data.tags
            if given.info.experiment_id == experiment_id and not is_shared:
                return given.info.run_id
            tags["mlflow.parentRunId"] = given.info.run_id

        def find() -> list[str]:
            runs = client.search_runs([experiment_id], f"attributes.start_time = {started}")
            ours = (run for run in runs if run.data.tags.get("run_dir") == str(folder))
            return [run.info.run_id for run in ours if "ending" not in run.data.tags]

        def create() -> str:
            return client.create_run(experiment_id, started, tags, folder.name).info.run_id

        return _just_one(find, create, client.delete_run)

    def _note(self, **progress: Any) -> None:
        self._link.update(progress)
        write_json(self._folder / files.MLFLOW_LINK, self._link)

    def _send_rows(self, has_ended: bool) -> None:
        """Send the rows that are new. MLflow can't forget, so it keeps its first row for a step."""
        # The loop body may still add to the last row. Those before it are final when read again.
        run_id, rows = self._link["run_id"], scan_metrics(self._folder, self._offset)
        count = None if has_ended else max(sum(1 for _ in rows) - 1, 0)
        final = islice(scan_metrics(self._folder, self._offset), count)
        while block := list(islice(final, _ROWS_AT_ONCE)):
            if new := [row for row, _ in block if row["frames"] > self._link["frames"]]:
                self._client.log_batch(run_id, [each for row in new for each in _metrics(row)])
                self._note(frames=new[-1]["frames"])
            last, self._offset = block[-1]
            self._timestamp = last["timestamp"]

    def _send_results(self, summary: dict[str, Any]) -> tuple[str | None, str | None]:
        """Returns the id of a model that awaits its files, and a notice."""
        client, run_id, frames = self._client, self._link["run_id"], summary["frames"]
        tags = {name: summary[name] for name in summary.keys() & {"backend", "device"}}
        ending = ": ".join(filter(None, [summary["status"], summary["error"]]))
        tags["ending"] = ending[:_LONGEST_VALUE]
        areas = {key: summary.get(key) for key in ("frames", *AREAS)}
        metrics = _metrics(areas | {"timestamp": self._timestamp})
        client.log_batch(run_id, metrics, tags=[RunTag(*tag) for tag in tags.items()])
        if summary["eval_return"] is None:
            return None, None
        model_id, is_scored = None, self._link.get("scored_frames") == frames
        try:
            if summary["standalone_policy"] and not (is_scored and self._link.get("model_uri")):
                model_id = self._model_id(frames)
        except MlflowException as error:
            if error.get_http_status_code() != HTTPStatus.NOT_FOUND:
                raise
            return None, f"logs no models, which need MLflow 3: use the artifact {files.POLICY}"
        finally:
            if not is_scored:  # a repeat has the same timestamp, and so counts as the same metric
                scores = {key: summary[key] for key in ("frames", "eval_return", "eval_success")}
                scores["timestamp"] = self._timestamp
                client.log_batch(run_id, _metrics(scores, model_id))
                self._note(scored_frames=frames, model_uri=None)
        if not summary["standalone_policy"]:
            return None, (
                "gets no model, as the actor has modules of your own: build it again, and call "
                "load_policy(run_dir, into=actor)"
            )
        return model_id, None

    def _model_id(self, frames: int) -> str:
        client, run_id, tags = self._client, self._link["run_id"], {"frames": str(frames)}
        experiment_id = client.get_run(run_id).info.experiment_id

        def find() -> list[str]:
            query = f"source_run_id = '{run_id}' AND tags.frames = '{frames}'"
            found = client.search_logged_models([experiment_id], query)
            return [model.model_id for model in found if model.name == "policy"]

        def create() -> str:
            return client.create_logged_model(experiment_id, "policy", run_id, tags).model_id

        return _just_one(find, create, client.delete_logged_model)

    def _send_artifacts(self, summary: dict[str, Any], model_id: str | None) -> None:
        client, run_id = self._client, self._link["run_id"]
        self._send_config()
        for name in (files.POLICY, files.CURVE, files.FLIGHTS, files.MASKS):
            if (self._folder / name).exists():
                client.log_artifact(run_id, str(self._folder / name))
        if model_id is not None:
            self._send_model(model_id, summary["frames"])
        if summary:
            client.log_dict(run_id, summary | files.mlflow_entries(self._link), files.SUMMARY)

    def _send_config(self) -> None:
        text = without_passwords(files.config_text(read_config(self._folder)))
        self._client.log_text(self._link["run_id"], text, files.CONFIG)

    def _save_model(self, folder: str) -> None:
        mlflow.pyfunc.save_model(
            folder,
            loader_module="sparsefly.training.mlflow_model",
            data_path=str(self._folder / files.POLICY),
            pip_requirements=_requirements(),
        )

    def _send_model(self, model_id: str, frames: int) -> None:
        client, run_id = self._client, self._link["run_id"]
        with tempfile.TemporaryDirectory() as folder:
            self._save_model(folder)
            client.log_model_artifacts(model_id, folder)
        client.finalize_logged_model(model_id, "READY")
        outputs = client.get_run(run_id).outputs
        if not outputs or all(each.model_id != model_id for each in outputs.model_outputs):
            client.log_outputs(run_id, [LoggedModelOutput(model_id, frames)])
        self._note(model_uri=f"models:/{model_id}")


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


def _just_one(
    find: Callable[[], list[str]], create: Callable[[], str], delete: Callable[[str], None]
) -> str:
    """A try that was killed, or lost its reply, may have made it. So may MLflow's own retries."""
    kept = next(iter(find()), None) or create()
    for other in set(find()) - {kept}:
        delete(other)
    return kept


def _find_run(client: MlflowClient, run_id: str) -> Run | None:
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    return run if run.info.lifecycle_stage == "active" else None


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


def _origin(record: Mapping[str, Any]) -> dict[str, str]:
    tags = {"mlflow.source.name": record["program"], "mlflow.source.type": "LOCAL"}
    tags["mlflow.user"] = record["user"]
    if git := record["git"]:
        tags |= {"mlflow.source.git.commit": git["commit"], "git.dirty": str(git["dirty"])}
    tags |= {k: v for k, v in _flattened(record.get("origin", {}), "origin.") if v != "None"}
    return tags | dict(_flattened(record["versions"], "version."))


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
