"""What `device=auto` takes. The card is a stand-in, on which nothing is built."""

import logging

import pytest
import torch

from sparsefly.agents.storage import encode_state
from sparsefly.envs import registry
from sparsefly.training import resolve
from sparsefly.training.config import device, experiment

GPU = torch.device("cuda:0")


@pytest.fixture
def card(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sparsefly")
    monkeypatch.setattr(device, "resolve_device", lambda _: GPU)


def chosen(line, **others):
    config = resolve(line.split()) | others
    return device.chosen_device(config, lambda: experiment._measured(config))


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize(
    ("line", "wanted", "reason"),
    [
        # The side that won in each row of the measured table.
        ("agent=ppo env.num_envs=1024", "cpu", "1,024 envs × 9,797 parameters are under"),
        ("agent=ppo env.num_envs=8192", "cuda:0", "8,192 envs × 9,797 parameters reach"),
        ("agent=lstm_trpo env=plume_memory", "cpu", "128 envs × 35,525 parameters are under"),
        ("agent=lstm_trpo env=plume_memory env.num_envs=1024", "cuda:0", "reach"),
        ("agent=gpu_ppo", "cuda:0", "reach"),
        ("env=gym env.id=CartPole-v1 env.num_envs=4096 frames_per_batch=4096", "cpu", "the host"),
        ("env=gym env.id=CartPole-v1 actor.hidden=[8192,8192]", "cuda:0", "reach"),
    ],
)
def test_auto_follows_the_rule_and_says_why(caplog, line, wanted, reason):
    assert chosen(line) == wanted
    assert f"device=auto takes {wanted}, as" in caplog.text
    assert reason in caplog.text


@pytest.mark.usefixtures("card")
def test_a_named_device_is_taken_as_it_is(caplog):
    assert chosen("agent=gpu_ppo device=cpu") == "cpu"
    assert not caplog.text


def saved_on(folder, kind):
    (folder / "checkpoints").mkdir()
    state = {"trainer": {"cuda_random": torch.zeros(16).byte() if kind == "cuda" else None}}
    (folder / "checkpoints/000000000100.safetensors").write_bytes(encode_state("checkpoint", state))
    (folder / "checkpoints/000000000200.safetensors").write_bytes(b"cut short")
    return str(folder)


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize(("preset", "kind"), [("gpu_ppo", "cpu"), ("ppo", "cuda")])
def test_a_resumed_run_keeps_its_kind_of_device_against_the_rule(tmp_path, preset, kind):
    assert chosen(f"agent={preset}", resume=saved_on(tmp_path, kind)).startswith(kind)


def test_a_run_from_a_gpu_goes_on_without_one_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert chosen("agent=gpu_ppo", resume=saved_on(tmp_path, "cuda")) == "cpu"
    assert "was on a GPU" in caplog.text


def test_make_env_goes_by_the_env_alone(monkeypatch):
    monkeypatch.setattr(registry, "resolve_device", lambda _: GPU)
    monkeypatch.setattr(registry, "FlyEnv", lambda task, device, **_: device)
    assert registry.make_env("hover", num_envs=2048, device="auto") == GPU
    assert registry.make_env("hover", num_envs=2047, device="auto").type == "cpu"
    assert registry.make_env("CartPole-v1", num_envs=2, device="auto").device.type == "cpu"
