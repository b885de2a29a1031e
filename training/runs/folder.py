"""A run's folder: its file names, its lock, its config and its metrics. Torch is not imported."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

StrPath = str | os.PathLike[str]

FORMAT = 1
RECORD, CONFIG, METRICS, SUMMARY = "run.json", "config.yaml", "metrics.jsonl", "summary.json"
POLICY, CHECKPOINTS, MLFLOW_LINK = "policy.safetensors", "checkpoints", "mlflow.json"
INITIAL = "initial.safetensors"
CURVE, FLIGHTS, MASKS = "learning_curve.png", "flights.png", "masks.png"
_LOCK, _PARTIAL = ".lock", ".partial"
_MOST_REPEATS = 100_000


@contextmanager
def claim(path: Path, resume: bool) -> Iterator[None]:
    """The sole right to write a run into `path`. The system withdraws it if the process dies."""
    _check_contents(path, resume)
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / _LOCK, thread_local=False).acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(f"{path} is in use by a run that is still going") from None
    try:
        with lock:
            _check_contents(path, resume)  # another run may have come and gone meanwhile
            yield
    finally:
        if not (path / RECORD).exists():  # no run began, so the folder is left as it was found
            with suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                for folder in created:
                    folder.rmdir()


def _check_contents(path: Path, resume: bool) -> None:
    if resume:
        read_record(path)
    elif (path / RECORD).exists():
        if not saved_nothing(path):
            raise FileExistsError(f"{path} holds another run: resume it, or choose another run_dir")
    elif path.exists() and any(p.name != _LOCK and p.suffix != _PARTIAL for p in path.iterdir()):
        raise FileExistsError(f"{path} holds other files: choose a new or empty folder as run_dir")


def saved_nothing(folder: Path) -> bool:
    """Whether `folder` holds a run that ended before its first checkpoint, so can start again."""
    try:
        is_ours = "versions" in read_record(folder)
    except (OSError, ValueError):
        return False
    saved = [*folder.glob(f"{CHECKPOINTS}/[!.]*"), *folder.glob(POLICY)]
    return is_ours and not saved and not any(scan_metrics(folder))


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """The system's message for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"can't write {path}: {error.strerror or error}") from None


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, even a power cut, `path` holds either its old contents or all of `data`."""
    partial = path.with_name(f".{path.name}{_PARTIAL}")
    try:
        with naming_failures(path):
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Windows and some network file systems can't sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_partial_files(folder: Path) -> None:
    """A process that is killed while it writes leaves one behind."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        if MLFLOW_LINK not in partial.name:  # a killed run's sender may still be writing it
            partial.unlink()


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    write_atomically(path, (json_text(data) + "\n").encode())


def json_text(data: Any) -> str:
    return json.dumps(_finite(data), indent=2)


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return _read_mapping(path, json.loads) if path.exists() else {}


def _read_mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        data = parse(path.read_bytes())
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is damaged: {' '.join(str(error).split())}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{path} is damaged: it holds no mapping")
    return data


def read_record(run_dir: StrPath) -> dict[str, Any]:
    """What a run noted when it began: experiment, tags, versions and commit."""
    path = Path(run_dir).expanduser() / RECORD
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} holds no run")
    record = read_json(path)
    if record.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {record.get('format')!r}, and this sparsefly reads {FORMAT}: it "
            "comes from a newer release or from another program"
        )
    return record


def mlflow_entries(link: Mapping[str, Any]) -> dict[str, str | None]:
    """What a summary says about MLflow, given the contents of mlflow.json."""
    return {"mlflow_run_id": link.get("run_id"), "mlflow_model_uri": link.get("model_uri")}


def link_summary(folder: Path) -> dict[str, Any]:
    """Bring the summary's MLflow entries up to date, and return it."""
    summary, entries = read_json(folder / SUMMARY), mlflow_entries(read_json(folder / MLFLOW_LINK))
    if summary and summary | entries != summary:
        summary |= entries
        write_json(folder / SUMMARY, summary)
    return summary


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that `config=` would read as null or as a number."""


_Dumper.add_implicit_resolver("!", re.compile(r"(None|[-+]?[\d.][\d._]*[eE][-+]?\d+)$"), None)


def check_aliases(root: yaml.Node) -> None:
    """A few lines of aliases to aliases can stand for billions of values."""

    @cache
    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(size(key) + size(value) for key, value in node.value)
        return 1 + sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

    if size(root) - size.cache_info().currsize > _MOST_REPEATS:
        raise ValueError(f"its aliases (*name) repeat more than {_MOST_REPEATS:,} values")


def _load_yaml(data: bytes) -> Any:
    if (root := yaml.compose(data, yaml.SafeLoader)) is None:
        return None
    check_aliases(root)
    return yaml.SafeLoader("").construct_document(root)


def config_text(config: Mapping[str, Any]) -> str:
    try:
        return yaml.dump(_plain(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    except yaml.representer.RepresenterError as error:
        raise ValueError(f"config must be plain data, but it holds {error.args[-1]!r}") from None


def read_config(run_dir: StrPath) -> dict[str, Any]:
    """The config of the run in `run_dir` or, if it was given none, its trainer's settings."""
    read_record(run_dir)
    path = Path(run_dir).expanduser() / CONFIG
    if not path.exists() and saved_nothing(path.parent):
        raise ValueError(f"{path.parent} was left before anything was saved: start the run again")
    return _read_mapping(path, _load_yaml)


def append_metrics(folder: Path, row: Mapping[str, Any], start: int | None = None) -> int:
    """Returns where the row starts. Given that again, it replaces the row."""
    path = folder / METRICS
    with naming_failures(path), path.open("ab") as file:
        start = file.tell() if start is None else file.truncate(start)
        file.write(json.dumps(_finite(row)).encode() + b"\n")
    return start


def scan_metrics(folder: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole row after byte `offset`, with the offset of its end. A crash may tear the last."""
    with suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and "frames" in row:
                yield row, offset


def read_metrics(run_dir: StrPath) -> list[dict[str, Any]]:
    """One flat row for each iteration, in order."""
    read_record(run_dir)
    return [row for row, _ in scan_metrics(Path(run_dir).expanduser())]


def rewind_metrics(folder: Path, frames: int, last_row: Mapping[str, Any] | None = None) -> None:
    """Drop the rows after `frames`, which a resumed run writes again. Add `last_row` if lost."""
    kept = [(row["frames"], end) for row, end in scan_metrics(folder) if row["frames"] <= frames]
    reached, end = kept[-1] if kept else (0, 0)
    with (folder / METRICS).open("ab") as file:
        file.truncate(end)
    if last_row is not None and last_row["frames"] > reached:
        append_metrics(folder, last_row)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
