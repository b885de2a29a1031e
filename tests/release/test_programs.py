"""The release's examples, and the Python blocks of each page of its manual, still run."""

import runpy

import pytest
from release.probes import RECORDED

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*/*.py")), ids=lambda path: path.stem)
def test_a_program_written_for_the_release_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
