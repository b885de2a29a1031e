import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[3] / "examples"


def load(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 80
    return runpy.run_path(str(EXAMPLES / name))


def test_late_updates_and_late_targets_learn_alike():
    late_updates, late_targets = load("delayed_regression.py")["main"]()
    assert late_updates == pytest.approx(late_targets, rel=1e-4)
    assert sum(late_updates[-50:]) / 50 < 0.1  # always answering 0 would score 0.52


def test_gflownet_samples_are_within_005_total_variation_of_the_target():
    example = load("gflownet.py")
    target = example["REWARD"] / example["REWARD"].sum()
    assert (example["main"]() - target).abs().sum() / 2 < 0.05
    assert (torch.full_like(target, 1 / target.numel()) - target).abs().sum() / 2 > 0.3
