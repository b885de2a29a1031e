"""Reads masks from the files that people save them in. No file can make it run code."""

import csv
import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import scipy.sparse
import torch
from safetensors import SafetensorError, safe_open

from ..checks import checked
from ..storage import read_state
from ..text import decode

Masks = np.ndarray | dict[str, np.ndarray]
_Line = tuple[int, list[str]]  # its number in the file, and its cells

_USUAL_KEYS = ("masks", "state_dict", "model_state_dict", "model")
_CHECKPOINT_KEYS = {
    "actor": (*_USUAL_KEYS, "policy", "weights", "agent", "actor"),
    "critic": (*_USUAL_KEYS, "trainer", "agent", "critic"),
}
_COMMENT = re.compile(r"\s*(#(?![A-Z])|sep=)")  # but #N/A is a cell, and must be reported
_WORDS = {"true": 1.0, "false": 0.0}
_DAMAGE = (EOFError, KeyError, RuntimeError, csv.Error, zipfile.BadZipFile, zlib.error)


@checked
def load_masks(
    path: str | os.PathLike[str], *, network: Literal["actor", "critic"] = "actor"
) -> Masks:
    """The masks in a file: by name, or one array if the file names none.

    From a state dict, a policy file or a checkpoint, each `name_mask` is returned as `name`.
    `network` says whose, where the file holds both. `apply_masks` checks shapes and values.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    try:
        if suffix in (".npy", ".npz"):
            return _read_numpy(path)
        if suffix in (".pt", ".pth"):
            return _read_torch(path, network)
        if suffix == ".safetensors":
            return _read_safetensors(path, network)
        if suffix in (".csv", ".tsv", ".txt"):
            return _read_table(path)
        raise ValueError(
            "its name should end in .npy, .npz, .pt, .pth, .safetensors, .csv, .tsv or .txt"
        )
    except ValueError as error:
        raise ValueError(f"can't read masks from {path}: {error}") from None
    except (*_DAMAGE, SafetensorError) as error:
        raise ValueError(f"can't read masks from {path}: it is damaged ({error!r})") from None


def _read_numpy(path: Path) -> Masks:
    with path.open("rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            arrays = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
        except ValueError as error:
            if "pickle" not in str(error):
                raise
            raise ValueError(
                "it is not a NumPy file of plain arrays. Save them with np.savez(path, **masks)"
            ) from None
    if {"format", "shape", "data"} <= arrays.keys():
        return scipy.sparse.load_npz(path).toarray()
    return _as_array(arrays["arr_0"], "it") if list(arrays) == ["arr_0"] else _by_name(arrays)


def _read_torch(path: Path, network: str) -> Masks:
    with path.open("rb") as file:
        try:
            with torch.sparse.check_sparse_tensor_invariants():
                content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, IndexError, OSError):
            raise ValueError(
                "it is not a torch file of plain tensors. Save a dict of tensors, or a state_dict()"
            ) from None
    return _by_name(content, network) if isinstance(content, Mapping) else _as_array(content, "it")


def _read_safetensors(path: Path, network: str) -> Masks:
    with safe_open(path, "pt") as file:
        if "skeleton" not in (file.metadata() or {}):
            return _by_name({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    state = read_state(path, "policy", "checkpoint")
    if network == "critic" and "trainer" not in state:
        raise ValueError("a policy file has no critic. Give a file from the run's checkpoints/")
    if network == "critic" and not any(
        key.endswith("_mask") for key in state["trainer"]["agent"]["critic"]
    ):
        raise ValueError("its critic is dense")
    return _by_name(state, network)


def _by_name(content: Mapping[Any, Any], network: str = "actor") -> dict[str, np.ndarray]:
    for key in _CHECKPOINT_KEYS[network]:
        if isinstance(content.get(key), Mapping):
            return _by_name(content[key], network)
    entries = {str(name): value for name, value in content.items()}
    masks = {
        name.removesuffix("_mask"): entries[name] for name in entries if name.endswith("_mask")
    }
    # In a state dict a mask stands beside its weight, which tells it from, say, `attn_mask`.
    paired = {name: masks[name] for name in masks if {name, f"{name}_orig"} & entries.keys()}
    chosen = paired or {name.removesuffix("_mask"): value for name, value in entries.items()}
    if not chosen:
        raise ValueError("it is empty")
    return {name: _as_array(value, repr(name)) for name, value in chosen.items()}


def _as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense()
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise ValueError(f"{name} is not an array of numbers, or a dict of them by parameter name")
    return value.astype(value.dtype.newbyteorder("="), copy=False)


def _read_table(path: Path) -> np.ndarray:
    lines = _without_labels(_split(decode(path.read_bytes()).rstrip("\x1a")))  # DOS's end of file
    table = []
    for number, cells in lines:
        if len(cells) != len(lines[0][1]):
            raise ValueError(
                f"line {number} has {len(cells)} values, "
                f"but line {lines[0][0]} has {len(lines[0][1])}"
            )
        table.append(row := [_number(cell) for cell in cells])
        if None in row:
            raise ValueError(f"line {number} holds {cells[row.index(None)]!r}. Use only 0 and 1")
    return np.array(table)


def _split(text: str) -> list[_Line]:
    lines = [
        (number, line)
        for number, line in enumerate(text.splitlines(), start=1)
        if line.strip(' \t\xa0,;"') and not _COMMENT.match(line)
    ]
    # The last line holds values, where the first may be a title.
    last = lines[-1][1].strip() if lines else ""
    delimiter = next((mark for mark in "\t;|," if mark in last), " ")
    rows = []
    for number, line in lines:
        line = line.strip() if delimiter == " " else line
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        rows.append((number, [cell.strip() for cell in cells]))
    # A spreadsheet pads every row with the empty columns around the table.
    used = {index for _, cells in rows for index, cell in enumerate(cells) if cell}
    first, end = min(used, default=0), max(used, default=0) + 1
    return [(number, cells[first:end]) for number, cells in rows]


def _without_labels(lines: list[_Line]) -> list[_Line]:
    """Drop titles, a header row and an index column. Nothing that could be a mask is dropped."""
    indexed = False
    while lines:
        corner, *rest = header = lines[0][1]
        numbered = len(lines) > 1 and (
            _is_range(header) or (_is_range(rest) and _is_text([corner]))
        )
        # pandas and R leave the corner empty above an index.
        blank_corner = not corner and (_is_text(rest) or _is_range(rest, least=0))
        if not (_is_text(header) or numbered or blank_corner):
            break
        indexed = blank_corner and all(cells and cells[0] for _, cells in lines[1:])
        lines = lines[1:]
        if not _is_text(header):
            break
    if not lines:
        raise ValueError("it holds no rows of numbers")
    column = [cells[0] if cells else "" for _, cells in lines]
    if len(lines[0][1]) > 1 and (
        indexed or (all(column) and _is_text(column)) or _is_range(column)
    ):
        return [(number, cells[1:]) for number, cells in lines]
    return lines


def _is_text(cells: list[str]) -> bool:
    return all(_number(cell) is None for cell in cells)


def _is_range(cells: list[str], least: int = 2) -> bool:
    """Whether the cells count up from 0 or 1, and reach `least`: no mask reaches 2."""
    return any(
        len(cells) + start > least and cells == [str(start + i) for i in range(len(cells))]
        for start in (0, 1)
    )


@lru_cache(maxsize=64)
def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return _WORDS.get(cell.lower())
