import shutil

import pytest
import torch
from release.probes import RECORDED


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(RECORDED / "stored.zip", folder)
    return folder


@pytest.fixture
def expected(unpacked, tmp_path, monkeypatch):
    """What the release measured. The test runs in a copy of the folder that it wrote."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "stored"))
    return torch.load("expected.pt")
