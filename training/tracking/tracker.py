"""The training side of tracking. MLflow itself runs in another process: see `sender`."""

import json
import logging
import os
import re
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any, cast
from urllib.error import HTTPError

from ..runs.folder import MLFLOW_LINK, Claim, StrPath, link_summary, read_json, read_record
from .spare_time import watch_for_starving

_SQLITE = "sqlite:///"
_PROBE_SECONDS, _CONNECT_SECONDS, _ENDING_SECONDS = 4, 60, 180
_SENDER_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own defaults wait four minutes for a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}
_log = logging.getLogger("sparsefly")


def resolve_uri(tracking: bool | str, folder: Path) -> str | None:
    """The store that `tracking` stands for. With True, a run stays in the store that has it."""
    if tracking is False:
        return None
    if tracking is True:
        earlier = read_json(folder / MLFLOW_LINK).get("uri")
        default = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        tracking = default if earlier in (None, without_passwords(default)) else str(earlier)
    if not isinstance(tracking, str) or not re.match(r"(?!file:)[\w+]+://|databricks$", tracking):
        raise ValueError(
            f"{tracking!r} is not a tracking URI: give sqlite:///FILE, http://HOST:PORT or a "
            "database's URI"
        )
    if (file := sqlite_file(tracking)) is None:
        return tracking
    if _needs_parsing(f"{tracking}{file}"):
        return _parsed(tracking).set(database=file.as_posix()).render_as_string()
    return _SQLITE + file.as_posix()


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith(_SQLITE):
        return None
    path = _parsed(uri).database if _needs_parsing(uri) else uri.removeprefix(_SQLITE)
    return Path(path or "").expanduser().absolute()


def _needs_parsing(text: str) -> bool:
    return "%" in text or "?" in text


def _parsed(uri: str) -> Any:
    """SQLAlchemy is slow to import, but its releases differ in how they read % and ?."""
    from sqlalchemy.engine import make_url

    return make_url(uri)


def without_passwords(text: str) -> str:
    return re.sub(r"(://[^/\s:@]*):[^/\s]*@", r"\1@", text)


class Tracker:
    """Starts the process that copies a run's folder to MLflow, and passes on its complaints."""

    def __init__(self, uri: str, folder: Path, experiment: str) -> None:
        _probe(uri)
        self._name = f"MLflow at {without_passwords(uri)}"
        self._problem: str | None = "its process ended early"
        self._answered, self._is_started = threading.Event(), False
        self._said: list[str] = []
        self._lock = threading.Lock()  # held to speak to the process, or to replace it
        self._launch()
        self._say(json.dumps({"uri": uri, "folder": str(folder), "experiment": experiment}))
        # A new local store takes seconds to build, and training need not wait for that.
        if sqlite_file(uri) is None and (
            not self._answered.wait(_CONNECT_SECONDS) or self._problem
        ):
            problem = self._problem if self._answered.is_set() else "it does not answer"
            self._process.kill()
            self.close()
            raise ConnectionError(f"{self._name} can't be used: {problem}")

    def start(self, beside_training: bool = False) -> None:
        """The folder now holds a run."""
        self._is_started = True
        self._say("start")
        if beside_training:
            with self._lock:
                self._write("yield")
            watch_for_starving(self._process.pid, self._replace)

    def close(self) -> str | None:
        """Wait for the rest to be sent. Returns what went wrong, if anything is still unsent."""
        if "end" in self._said:
            return None
        self._say("end")
        if not self._is_started:
            return None  # it leaves by itself
        deadline = time.monotonic() + _ENDING_SECONDS
        while self._is_running() and time.monotonic() < deadline:
            time.sleep(0.01)
        with self._lock:
            self._process.kill()
            self._listener.join()
        if self._process.wait() == 0:
            return None
        if time.monotonic() >= deadline:
            self._problem = f"sending took more than {_ENDING_SECONDS} s"
        return f"{self._name} has not got all of this run: {self._problem or 'it was stopped'}"

    def _launch(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.sender"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_SENDER_DEFAULTS | dict(os.environ),
            process_group=0,  # Ctrl-C is for the trainer, which then ends the sender
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _replace(self) -> None:
        """With one of normal priority. The folder says how far the old one came."""
        with self._lock:
            if self._process.poll() is not None:
                return
            self._process.kill()
            self._listener.join()
            cast(IO[bytes], self._process.stdin).close()
            self._launch()
            for line in self._said:
                self._write(line)

    def _is_running(self) -> bool:
        with self._lock:
            return self._process.poll() is None

    def _say(self, line: str) -> None:
        with self._lock:
            self._said.append(line)
            self._write(line)

    def _write(self, line: str) -> None:
        commands = cast(IO[bytes], self._process.stdin)
        with suppress(OSError, ValueError):  # a sender that has died must not stop training
            os.write(commands.fileno(), line.encode() + b"\n")
        if line == "end":
            commands.close()

    def _listen(self) -> None:
        has_warned = False
        with cast(IO[bytes], self._process.stdout) as lines:
            for line in lines:
                self._problem = json.loads(line)
                self._answered.set()
                has_warned &= self._problem is not None
                if self._problem and self._is_started and not has_warned:
                    has_warned = True
                    _log.warning(
                        "%s can't be used: %s. Metrics stay in the run's folder until it can",
                        self._name,
                        self._problem,
                    )
        self._answered.set()
        self._process.wait()


def send_run(run_dir: StrPath, *, tracking: bool | str = True) -> str:
    """Send what MLflow lacks of a run that has ended, and return its MLflow run id."""
    folder = Path(run_dir).expanduser().absolute()
    experiment, uri = read_record(folder)["experiment"], resolve_uri(tracking, folder)
    if uri is None:
        raise ValueError("tracking must be True or a URI")
    claim = Claim(folder, resume=True)
    try:
        tracker = Tracker(uri, folder, experiment)
        tracker.start()
        if problem := tracker.close():
            raise ConnectionError(problem)
        link_summary(folder)
    finally:
        claim.release()
    return read_json(folder / MLFLOW_LINK)["run_id"]


def _probe(uri: str) -> None:
    """Find the usual faults at once, without the seconds that importing MLflow takes."""
    if (file := sqlite_file(uri)) is not None:
        _check_sqlite(file)
    elif uri.startswith(("http://", "https://")):
        address = re.sub(r"://[^/]*@", "://", uri).rstrip("/")
        try:
            urllib.request.urlopen(f"{address}/health", timeout=_PROBE_SECONDS).close()
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            # Logins and certificates are left to MLflow, which has settings for them.
            if not isinstance(error, HTTPError) and not isinstance(reason, ssl.SSLError):
                raise ConnectionError(
                    f"the tracking server at {address} does not answer ({reason}): start it, "
                    "give another URI or turn tracking off"
                ) from None


def _check_sqlite(file: Path) -> None:
    nearest = next(path for path in (file, *file.parents) if path.exists())
    if not os.access(nearest, os.W_OK) or nearest.is_dir() == (nearest == file):
        raise PermissionError(f"the tracking store {file} can't be written")
    if nearest == file:
        with file.open("rb") as opened:
            if opened.read(15) not in (b"", b"SQLite format 3"):
                raise ValueError(f"the tracking store {file} is not a SQLite file")
