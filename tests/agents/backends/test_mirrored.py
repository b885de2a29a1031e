"""An edit to the plain code changes the default run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sparsefly.agents.backends import mirrored

ROOT = Path(__file__).parents[3]


def test_the_fast_paths_were_written_for_this_plain_code():
    """If it fails, see that the fast paths still do what the file does, and enter the new value."""
    found = {name: f"0x{module.checksum:08X}" for name, module in mirrored.MODULES.items()}
    assert {name: f"0x{value:08X}" for name, value in mirrored.CHECKSUMS.items()} == found


def test_comments_and_line_endings_are_no_edit():
    plain = mirrored.checksum("if a:\n    b()\nc()\n")
    assert mirrored.checksum("# why\r\nif a:  # so\r\n\r\n    b()\r\nc()") == plain
    assert mirrored.checksum("if a:\n    b()\n    c()\n") != plain


PROGRAM = """
import json, torch
from sparsefly.agents import PPO, make_actor, make_critic
from sparsefly.envs import make_env
from sparsefly.training import Trainer

for backend in ("auto", "eager"):
    torch.manual_seed(0)
    env = make_env("Pendulum-v1", num_envs=2, seed=0)
    agent = PPO(make_actor(env), make_critic(env))
    trainer = Trainer(agent, env, frames_per_batch=64, backend=backend)
    figures = [stats.metrics["agent/policy_loss"] for stats in trainer.iterate(192)]
    print(json.dumps([figures, trainer.backend_notes]))
"""


@pytest.mark.slow
def test_an_edit_to_the_loss_counts_even_if_it_starts_late(tmp_path):
    for name in ("agents", "collectors", "envs", "training"):
        shutil.copytree(ROOT / name, tmp_path / "sparsefly" / name)
    loss = tmp_path / "sparsefly/agents/algorithms/losses.py"
    line = "        value_loss = value_error(self.critic, minibatch)\n"
    edit = '        self.calls = getattr(self, "calls", 0) + 1\n'
    edit += "        policy_loss = policy_loss + 100 * (self.calls > 32)\n"
    loss.write_text(loss.read_text("utf-8").replace(line, line + edit), "utf-8")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables, cwd=tmp_path)
    (default, notes), (eager, _) = map(json.loads, output.splitlines())
    assert [round(figure) for figure in default] == [0, 0, 100]
    assert default == pytest.approx(eager, abs=1e-4)
    assert notes == [
        "PPO's update runs on the plain code: agents/algorithms/losses.py has been edited"
    ]
