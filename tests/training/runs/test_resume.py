import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from run_cases import (
    BATCH,
    assert_identical,
    contents,
    local_run,
    skip_pictures,
    small_trainer,
    train,
)
from tensordict import TensorDict

from sparsefly.agents import (
    TRPO,
    GradualPruning,
    OnlineActorCritic,
    ReDo,
    RigL,
    UnitPruning,
    storage,
)
from sparsefly.training import load_policy, read_config, read_metrics
from sparsefly.training.runs import folder as files

LSTM = {"memory": "lstm"}
SHRINK = UnitPruning((5, 3), start=0.2, end=0.8, critic=True)
CASES = {
    "gradual pruning": {"schedules": [GradualPruning(0.7, critic=True)], "task": "plume"},
    "rigl": {"actor": {"sparsity": 0.5}, "schedules": [RigL()]},
    "unit pruning": {"actor": {"sparsity": 0.3}, "schedules": [SHRINK]},
    "redo": {"actor": {"sparsity": 0.5}, "schedules": [ReDo(threshold=0.9, critic=True)]},
    "delay and lag": {"options": {"delay": 3, "lag": 2}, "schedules": [GradualPruning(0.5)]},
    "lstm with everything": {
        "actor": LSTM,
        "critic": LSTM,
        "options": {"delay": 2, "lag": 1},
        "schedules": [GradualPruning(0.4), SHRINK],
    },
    "lstm trpo": {"agent": TRPO, "actor": LSTM | {"sparsity": 0.5}, "critic": LSTM},
    "online": {"agent": OnlineActorCritic, "options": {"delay": 2}},
}
ITERATIONS = 6
FORMAT_1 = Path(__file__).parent / "format1"


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    skip_pictures(monkeypatch)


def repeatable(row):
    timings = ("seconds", "frames_per_second", "timestamp", "time/collect", "time/update")
    return {name: value for name, value in row.items() if name not in timings}


def final_state(trainer):
    state = repeatable(trainer.state_dict())
    del state["collector"]["episode_ids"]  # labels, which TorchRL's collector starts afresh
    return state


@pytest.mark.parametrize("collector", ["fast", "sync"])
@pytest.mark.parametrize("case", CASES)
def test_a_broken_run_is_bit_identical_to_an_unbroken_one(tmp_path, case, collector):
    settings = CASES[case] | {"collector": collector}
    unbroken = small_trainer(**settings)
    expected = [stats.metrics for stats in unbroken.iterate(ITERATIONS * BATCH)]
    expected_state = final_state(unbroken)

    for seed, last in enumerate([1, 3, None]):
        trainer = small_trainer(seed, **settings)
        run = local_run(trainer, tmp_path, resume=seed > 0)
        for stats in run.iterate(ITERATIONS * BATCH):
            if stats.iteration == last:
                break
    assert_identical(final_state(trainer), expected_state)
    rows = [{k: v for k, v in row.items() if "/" in k} for row in read_metrics(tmp_path)]
    assert list(map(repeatable, rows)) == list(map(repeatable, expected))


@pytest.mark.parametrize("collector", ["fast", "sync"])
def test_the_first_checkpoint_repeats_the_whole_run(tmp_path, collector):
    first = small_trainer(actor=LSTM, collector=collector)
    train(local_run(first, tmp_path), 3)
    expected, rows = final_state(first), read_metrics(tmp_path)
    for name in (f"{3 * BATCH:012d}", "best"):
        (tmp_path / "checkpoints" / f"{name}.safetensors").unlink()
    again = small_trainer(1, actor=LSTM, collector=collector)
    train(local_run(again, tmp_path, resume=True), 3)
    assert_identical(final_state(again), expected)
    assert list(map(repeatable, read_metrics(tmp_path))) == list(map(repeatable, rows))


def test_a_finished_run_goes_on_to_more_frames(tmp_path):
    train(local_run(small_trainer(task="CartPole-v1"), tmp_path, config={"a": 1}), 2)
    run = train(local_run(small_trainer(task="CartPole-v1"), tmp_path, resume=True), 4)
    assert [row["iteration"] for row in read_metrics(tmp_path)] == [1, 2, 3, 4]
    assert (run.summary["status"], run.summary["frames"]) == ("finished", 4 * BATCH)
    assert read_config(tmp_path) == {"a": 1}


def test_rotation_keeps_the_latest_and_the_best(tmp_path):
    run = local_run(small_trainer(), tmp_path, checkpoint_seconds=0, keep_checkpoints=2)
    train(run, 5)
    train(local_run(small_trainer(), tmp_path, resume=True, checkpoint_seconds=0), 9)
    names = sorted(path.stem for path in (tmp_path / "checkpoints").iterdir())
    assert names == [f"{n * BATCH:012d}" for n in (7, 8, 9)] + ["best"]
    scored = [row for row in read_metrics(tmp_path) if row["episodes"]]
    best = storage.read_state(tmp_path / "checkpoints/best.safetensors", "checkpoint")
    assert best["trainer"]["frames"] == max(scored, key=lambda r: r["episode_return"])["frames"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("truncated", "is truncated"), ("foreign", "is not a sparsefly"), ("newer", "has format 2")],
)
def test_resume_falls_back_to_the_last_good_checkpoint(
    tmp_path, monkeypatch, caplog, fault, message
):
    first = small_trainer()
    train(local_run(first, tmp_path, checkpoint_seconds=0), 3)
    expected, latest = final_state(first), tmp_path / f"checkpoints/{3 * BATCH:012d}.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 2)
        bad = {
            "truncated": latest.read_bytes()[:-100],
            "foreign": (tmp_path / "policy.safetensors").read_bytes(),
            "newer": storage.encode_state("checkpoint", {}),
        }[fault]
    latest.write_bytes(bad)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 4, "fra')

    trainer = small_trainer(1)
    run = local_run(trainer, tmp_path, resume=True)
    assert trainer.frames == 2 * BATCH
    assert message in caplog.text
    train(run, 3)
    assert_identical(final_state(trainer), expected)
    assert [row["iteration"] for row in read_metrics(tmp_path)] == [1, 2, 3]
    assert latest.with_suffix(".unusable").read_bytes() == bad


def test_a_refused_resume_changes_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent holds no run"):
        local_run(small_trainer(), tmp_path / "absent", resume=True)
    assert not list(tmp_path.iterdir())

    train(local_run(small_trainer(), tmp_path), 1)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="trainer with other settings"):
        local_run(small_trainer(actor=LSTM), tmp_path, resume=True, config={"new": 1})
    assert contents(tmp_path) == before

    for path in (tmp_path / "checkpoints").iterdir():
        path.write_bytes(b"")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"nothing to resume: .* is truncated"):
        local_run(small_trainer(), tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_files_of_format_1_still_load(tmp_path):
    """Never write these files again: a new format gets a folder of its own beside them."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    observed = TensorDict(observation=torch.tensor(expected["observation"]), batch_size=[2])
    for path in (folder, folder / "checkpoints" / f"{3 * BATCH:012d}.safetensors"):
        means = load_policy(path)(observed.clone())["loc"]
        torch.testing.assert_close(means, torch.tensor(expected["loc"]), atol=1e-6, rtol=1e-4)

    trainer = small_trainer(1, **CASES["lstm with everything"])
    run = local_run(trainer, folder, resume=True)
    assert trainer.frames == 3 * BATCH
    assert train(run, ITERATIONS).summary["status"] == "finished"


def test_a_run_with_no_config_keeps_its_trainers_settings(tmp_path):
    def build(**options):
        return small_trainer(options={"learning_rate": 0.02} | options, schedules=[SHRINK])

    train(local_run(build(), tmp_path), 2)
    first = read_config(tmp_path)
    assert (first["agent"]["learning_rate"], first["agent"]["class"]) == (0.02, "PPO")
    assert first["actor"]["shapes"] == [[8, 14], [8, 8], [4, 8]]
    assert first["schedules"]["0"]["hidden"] == [5, 3]
    assert (first["env"]["class"], first["env"]["episode_steps"]) == ("Hover", 11)
    train(local_run(build(clip=0.1), tmp_path, resume=True), 3)
    changes = {"total_frames": 3 * BATCH, "agent": first["agent"] | {"clip": 0.1}}
    assert read_config(tmp_path) == first | changes


def test_a_smaller_total_may_not_leave_a_schedule_unfinished():
    trainer = small_trainer(schedules=[SHRINK])
    next(trainer.iterate(100 * BATCH))
    with pytest.raises(ValueError, match="UnitPruning would be past its end"):
        trainer.iterate(1.2 * BATCH)
    list(trainer.iterate(2 * BATCH))
    assert [len(trainer.agent.actor.network.layers[i].weight) for i in (0, 2)] == [5, 3]


def test_a_total_that_has_been_passed_is_refused(tmp_path):
    train(local_run(small_trainer(), tmp_path), 1.5)
    with pytest.raises(ValueError, match="64 frames are done already"):
        train(local_run(small_trainer(), tmp_path, resume=True), 1)
    assert train(local_run(small_trainer(), tmp_path, resume=True), 1.5).summary["frames"] == 64


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("written", [1, 2])
def test_a_run_that_saved_nothing_starts_again_or_resumes(tmp_path, monkeypatch, written, resume):
    replace, left = Path.replace, iter(range(written))

    def failing(path, target):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        with pytest.raises(OSError, match="No space left"):
            train(local_run(small_trainer(), tmp_path), 2)
    assert (tmp_path / "run.json").exists()
    run = train(local_run(small_trainer(), tmp_path, resume=resume), 2)
    assert run.summary["status"] == "finished"
    assert [row["iteration"] for row in read_metrics(tmp_path)] == [1, 2]
    assert read_config(tmp_path)["total_frames"] == 2 * BATCH


@pytest.mark.parametrize("fatal", [3, 4], ids=["row", "amended row"])
def test_a_failed_write_leaves_no_gap_in_the_metrics(tmp_path, monkeypatch, fatal):
    append, writes = files.append_metrics, itertools.count(1)

    def tearing(folder, row, start=None):
        start = append(folder, row, start)
        if next(writes) == fatal:
            os.truncate(folder / "metrics.jsonl", start + 20)
            raise OSError(errno.ENOSPC, "No space left")
        return start

    def loop(resume):
        for stats in local_run(small_trainer(), tmp_path, resume=resume).iterate(3 * BATCH):
            stats.metrics["mine"] = 1

    monkeypatch.setattr(files, "append_metrics", tearing)
    with pytest.raises(OSError, match="No space left"):
        loop(resume=False)
    loop(resume=True)
    found = [(row["iteration"], row.get("mine")) for row in read_metrics(tmp_path)]
    assert found == [(1, 1), (2, 1 if fatal == 4 else None), (3, 1)]
