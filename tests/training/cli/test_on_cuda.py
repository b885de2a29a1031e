"""Every preset, task and collector with `device=cuda`, from training to a policy on the CPU."""

import pytest
import torch

from sparsefly.envs import make_env
from sparsefly.training import build_trainer, evaluate, load_policy, read_metrics, resolve
from sparsefly.training.config.presets import presets

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("no_pictures")]

SHORT = "env.num_envs=8 frames_per_batch=128 eval_episodes=4 tracking.enabled=false device=cuda"
CASES = [
    *(f"agent={agent}" for agent in presets("agent")),
    *(f"env={task}" for task in ("plume_memory", "homing", "hover", "fixation")),
    "agent=sparse_trpo env=fixation",
    "agent=lstm_trpo env=gym env.id=CartPole-v1",
    "agent=sparse_ppo env=gym env.id=Pendulum-v1",
    "agent=sparse_lstm_trpo collector=sync",
    "agent=sparse_lstm_trpo collector=multi_sync shrink.hidden=[32]",
    "agent=lstm_ppo shrink.hidden=[32] shrink.critic=true",
    "agent=sparse_ppo pruning.method=rigl",
    "agent=sparse_ppo pruning.refit=true pruning.by=fisher pruning.scope=global",
    "agent=sparse_lstm_trpo pruning.method=gradual pruning.by=fisher",
    "agent=sparse_trpo pruning.method=set actor.execution=sparse",
    "agent=connectome_ppo connectome.form=recurrent",
]


@pytest.mark.parametrize("case", CASES)
def test_a_run_trains_resumes_and_acts_alike_on_the_cpu(sparsefly, case):
    for line in (f"{case} {SHORT} total_frames=384 run_dir=run", "resume=run total_frames=640"):
        result = sparsefly(f"train {line}")
        assert result.status == 0, result.err
    assert [row["frames"] for row in read_metrics("run")] == [128, 256, 384, 512, 640]

    start = build_trainer(resolve([*case.split(), "env.num_envs=8", "device=cpu"])).env.reset()
    on_cpu = load_policy("run").get_dist(start.clone())
    on_gpu = load_policy("run").cuda().get_dist(start.cuda())
    action = on_cpu.sample()
    torch.testing.assert_close(
        on_gpu.log_prob(action.cuda()).cpu(), on_cpu.log_prob(action), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(sparsefly, first, then):
    sparsefly(f"train agent=lstm_ppo env=hover {SHORT} device={first} total_frames=256 run_dir=run")
    result = sparsefly(f"train resume=run total_frames=512 device={then}")
    assert result.status == 0, result.err
    assert read_metrics("run")[-1]["frames"] == 512


def test_pictures_and_commands_work_on_a_gpu_run(sparsefly, monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    for line in (f"train env=hover {SHORT} total_frames=256 run_dir=run", "evaluate run"):
        result = sparsefly(line)
        assert result.status == 0, result.err
    assert list(tmp_path.glob("run/**/*.png"))
    policy = load_policy("run").cuda()
    assert evaluate(policy, make_env("hover", device="cuda"), episodes=4).mean_return != 0
