import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

from sparsefly.envs.registry import TASKS
from sparsefly.training import main, read_config, resolve

SCRIPT = """
import math
import sys
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from sparsefly.envs import register_task
from sparsefly.envs.tasks import Homing
from sparsefly.training import main

@dataclass(frozen=True, kw_only=True)
class Paid(Homing):
    pay: Annotated[float, Field(ge=0, le=5)] = 1.0
    limit: float = math.inf
    corner: tuple[int, int] = (0, 0)
    marks: list[str] = field(default_factory=list)
    shape: object = math.tanh

    def step(self, *arguments):
        step = super().step(*arguments)
        return step._replace(reward=0 * step.reward + self.pay)

register_task("paid", Paid)

if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.fixture
def script():
    Path("mine.py").write_text(SCRIPT)
    runpy.run_path("mine.py")
    yield
    del TASKS["paid"], gymnasium.registry["sparsefly/Paid-v0"]


def test_the_fields_of_a_registered_task_are_keys(script):
    env = resolve(["env=paid", "env.corner=[1,2e1]"])["env"]
    own = {"name": "paid", "pay": 1.0, "limit": math.inf, "corner": [1, 20], "marks": []}
    assert {key: env[key] for key in own} == own
    assert "shape" not in env
    with pytest.raises(ValueError, match=r"env\.pay must be .* at least 0 and at most 5, not '6'"):
        resolve(["env=paid", "env.pay=6"])
    with pytest.raises(ValueError, match=r"env\.pay applies only with env=paid"):
        resolve(["env.pay=2"])
    with pytest.raises(ValueError, match="Did you mean paid"):
        resolve(["env=payd"])


def test_a_registered_task_trains_resumes_and_is_evaluated(script, small, sparsefly, no_pictures):
    assert main(["train", *small.split(), "env=paid", "env.pay=2", "run_dir=a"]) == 0
    assert sparsefly("train resume=a total_frames=512").status == 0
    assert read_config("a")["env"]["pay"] == 2
    for change, pay in (("", 2), ("env.pay=3", 3)):
        scores = json.loads(sparsefly(f"evaluate a {change} --episodes 4 --json").out)["policy"]
        assert scores["return"]["value"] == pytest.approx(pay * scores["length"]["value"])


@pytest.mark.slow
def test_a_users_script_sweeps_its_task_in_other_processes(script, small):
    line = f"mine.py train -m {small} env=paid env.pay=0,1 run_dir=pair hydra/launcher=joblib"
    command = [sys.executable, *line.split(), "hydra.launcher.n_jobs=2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    summaries = [json.loads(path.read_text()) for path in sorted(Path().glob("*/*/summary.json"))]
    assert [summary["eval_return"] > 0 for summary in summaries] == [False, True]
