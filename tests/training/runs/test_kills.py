import itertools
import os
import random
import signal
import time
from functools import partial

import psutil
import pytest
from run_cases import (
    BATCH,
    assert_identical,
    forked,
    local_run,
    skip_pictures,
    small_trainer,
    train,
    wait_until,
)

from sparsefly.agents import GradualPruning, UnitPruning
from sparsefly.envs import make_env
from sparsefly.training import Trainer, read_metrics

pytestmark = pytest.mark.slow

ITERATIONS = 8


def test_every_run_that_saved_once_resumes_after_sigkill(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    schedules = [GradualPruning(0.6), UnitPruning((6, 5))]
    build = partial(small_trainer, schedules=schedules, options={"delay": 1})
    unbroken = build()
    list(unbroken.iterate(ITERATIONS * BATCH))

    def work(folder, fatal_write):
        writes, sync = itertools.count(1), os.fsync

        def dying_sync(descriptor):
            is_checkpoint = any(folder.glob("checkpoints/.0*.partial"))
            if is_checkpoint and next(writes) == fatal_write:
                os.ftruncate(descriptor, 1000)
                os.kill(os.getpid(), signal.SIGKILL)
            sync(descriptor)

        os.fsync = dying_sync
        train(local_run(build(), folder, checkpoint_seconds=0, keep_checkpoints=1), ITERATIONS)
        signal.pause()

    chance, torn = random.Random(0), 0
    for attempt in range(20):
        folder, in_a_save = tmp_path / str(attempt), attempt % 3 == 0
        process = forked(work, folder, chance.randint(2, ITERATIONS) if in_a_save else None)
        if not in_a_save:
            wait_until((folder / "policy.safetensors").exists)
            time.sleep(chance.uniform(0, 0.1))
            process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        torn += any(folder.rglob("*.partial"))

        trainer = build(seed=1)
        train(local_run(trainer, folder, resume=True), ITERATIONS)
        assert_identical(trainer.agent.state_dict(), unbroken.agent.state_dict())
        assert [row["iteration"] for row in read_metrics(folder)] == [*range(1, ITERATIONS + 1)]
        assert not any(folder.rglob("*.partial"))
    assert torn >= 7


def test_a_run_whose_workers_keep_dying_saves_and_stops(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    doom, learner = tmp_path / "doom", os.getpid()

    def build_env():
        if doom.exists() and os.getpid() != learner:
            os.kill(os.getpid(), signal.SIGKILL)
        return make_env("CartPole-v1", num_envs=4)

    agent = small_trainer(task="CartPole-v1").agent
    trainer = Trainer(agent, build_env, frames_per_batch=BATCH, collector="multi_sync", workers=1)
    run, others = local_run(trainer, tmp_path / "run"), psutil.Process().children()

    def workers():
        started = [child for child in psutil.Process().children() if child not in others]
        return [child for child in started if "resource_tracker" not in " ".join(child.cmdline())]

    loop = run.iterate(9 * BATCH)
    next(loop)
    doom.touch()
    for worker in workers():
        worker.kill()
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="worker"):
        next(loop)
    assert (run.summary["status"], workers()) == ("failed", [])
    resumed = small_trainer(task="CartPole-v1")
    local_run(resumed, run.path, resume=True)
    assert resumed.frames == BATCH
    assert_identical(resumed.agent.state_dict(), agent.state_dict())
