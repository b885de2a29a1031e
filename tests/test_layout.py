"""The dependency rules of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(package):
    """Each file with the top-level names that it imports. A sibling package appears as `.name`."""
    for path in (ROOT / package).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")[0]) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
                name = (node.module or node.names[0].name).split(".")[0]
                yield path, f".{name}" if node.level else name


@pytest.mark.parametrize("package", ["agents", "collectors", "envs"])
def test_the_lower_packages_stand_alone(package):
    found = list(imports(package))
    banned = ("hydra", "omegaconf", "mlflow", "sparsefly")
    assert "torch" in {name for _, name in found}
    assert not [(path, name) for path, name in found if name in banned or name.startswith(".")]


def test_training_joins_them_by_relative_imports():
    names = {name for _, name in imports("training")}
    assert {".agents", ".collectors", ".envs"} <= names
    assert "sparsefly" not in names


def test_only_the_backends_know_of_backends_or_of_numba():
    sources = [p for p in (ROOT / "agents").rglob("*.py") if "backends" not in p.parts]
    modules = {
        (path.relative_to(ROOT).as_posix(), word)
        for path in sources
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for word in ("backends", "numba")
        if word in ast.unparse(node)
    }
    assert modules == {("agents/__init__.py", "backends")}
