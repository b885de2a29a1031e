import shutil

import numpy as np
import pytest
import torch
from release.other_spaces import SPACES, trainer_for
from release.probes import RECORDED

from sparsefly.agents.storage import read_state
from sparsefly.training import evaluate, load_policy, main
from sparsefly.training.runs.folder import POLICY


@pytest.mark.parametrize("name", SPACES)
def test_images_dicts_and_boxes_act_and_resume_as_they_did(name):
    file, trainer = RECORDED / "spaces" / f"{name}.safetensors", trainer_for(name)
    saved = read_state(file, "checkpoint")
    trainer.agent.load_state_dict(saved["agent"])
    into = load_policy(file, into=trainer_for(name).agent.actor)
    assert len(set(saved["returns"])) > 1
    for policy in (load_policy(file), into, trainer.agent.actor):
        returns = evaluate(policy, trainer.env, episodes=12).returns
        np.testing.assert_allclose(returns, saved["returns"], atol=1e-4)
    assert next(trainer.iterate(8)).metrics["agent/grad_norm"] > 0


def test_an_export_gives_a_stored_policy_its_envs_numbering(tmp_path):
    run, env = tmp_path / "run", trainer_for("goal").env
    tiny = "env.num_envs=2 frames_per_batch=8 total_frames=8 eval_episodes=0 tracking.enabled=false"
    line = f"train agent=ppo env=gym env.id=Sampledgoal-v0 {tiny}"
    assert main([*line.split(), f"run_dir={run}"]) == 0
    shutil.copy(RECORDED / "spaces" / "goal.safetensors", run / POLICY)
    for format in "c", "torch":
        assert main(["export", str(run), "--format", format]) == 0
    assert "whole numbers, -1 to " in (run / "export" / "policy.h").read_text()
    seen = env.reset()
    (action,) = torch.export.load(run / "export" / "policy.pt2").module()(seen["observation"])
    assert action.equal(load_policy(run)(seen)["action"] - 1)
