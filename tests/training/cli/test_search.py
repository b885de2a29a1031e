import errno
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from run_cases import empty_store, wait_until

from sparsefly.training import read_config, read_metrics, resolve
from sparsefly.training.cli import search, train
from sparsefly.training.cli.search_space import Space
from sparsefly.training.cli.search_study import Study
from sparsefly.training.runs.curves import areas
from sparsefly.training.runs.folder import read_json, scan_metrics

RATE = "agent.learning_rate=log(1e-4,1e-2)"
TINY = (
    "env=gym env.id=CartPole-v1 agent=ppo env.num_envs=2 frames_per_batch=32 total_frames=96 "
    "agent.epochs=1 actor.hidden=[4] critic.hidden=[4] eval_episodes=1 backend=eager device=cpu "
    "tracking.enabled=false"
)


def trials(folder="s"):
    storage = JournalStorage(JournalFileBackend(f"{folder}/optuna.jsonl"))
    return optuna.load_study(study_name="search", storage=storage).trials


def states(folder="s"):
    return [trial.state.name for trial in trials(folder)]


@pytest.fixture
def scripted(monkeypatch):
    """In place of training, each trial logs the next of these curves, or raises the next error."""
    script = []

    def train_one(config, notices, label, watch):
        if isinstance(curve := script.pop(0), BaseException):
            raise curve
        (folder := Path(config["run_dir"])).mkdir()
        (folder / "run.json").write_text('{"format": 1}')

        def iterations():
            for step, row in enumerate(curve, 1):
                row = {"frames": 10 * step, "episodes": 1} | row
                with (folder / "metrics.jsonl").open("a") as file:
                    print(json.dumps(row), file=file)
                yield type("Stats", (), row)

        last = list(watch(iterations()))[-1]
        summary = {"eval_return": last.episode_return, "frames": last.frames}
        summary |= areas(read_metrics(folder), last.frames)
        (folder / "summary.json").write_text(json.dumps(summary))
        return 0

    monkeypatch.setattr(search, "train_one", train_one)
    monkeypatch.setattr(search, "launch", lambda jobs, *_: [job() for job in jobs])
    return script


def level(value):
    return [{"episode_return": value}] * 10


def test_ranges_take_the_type_of_their_key():
    expected = {
        "agent.clip=interval(1,2)": FloatDistribution(1, 2),
        "agent.epochs=interval(2,9)": IntDistribution(2, 9),
        RATE: FloatDistribution(1e-4, 1e-2, log=True),
        "env.num_envs=range(16,64,16)": IntDistribution(16, 48, step=16),
        "sparsity=range(0.1,0.4,0.1)": FloatDistribution(0.1, 0.3, step=0.1),
        "env.kwargs.size=int(log(2,50))": IntDistribution(2, 50, log=True),
        "pruning.method=gradual,set": CategoricalDistribution(["gradual", "set"]),
        "shrink.hidden=[2,2,2],[4,4,4]": CategoricalDistribution(["[2,2,2]", "[4,4,4]"]),
    }
    fixed = [
        "env=gym",
        "env.id=A-v0",
        "critic.hidden=${actor.hidden}",
        "tracking.tags.a='1,log(2)'",
    ]
    space = Space([*fixed, *expected, "actor.hidden=[log(8,64),7,choice(5,6)]"])
    point = space.suggest(trial := optuna.create_study().ask())
    in_list = [IntDistribution(8, 64, log=True), CategoricalDistribution(["5", "6"])]
    assert list(trial.distributions.values()) == [*expected.values(), *in_list]
    config = space.job(point | {"sparsity": 0.1 + 0.2}).config
    assert (config["sparsity"], config["tracking"]["tags"]) == (0.3, {"a": "1,log(2)"})
    widths = [point["actor.hidden[0]"], 7, int(point["actor.hidden[1]"])]
    assert config["actor"]["hidden"] == config["critic"]["hidden"] == widths


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "nothing to search"),
        ("agent.lr=log(1e-4,1e-2)", "Did you mean agent.learning_rate"),
        ("sparsity=interval(0.5,1.5)", "sparsity must be"),
        ("agent.clip=interval(0.3,0.1)", "must rise"),
        ("agent.clip=interval(0.1,inf)", "must rise"),
        ("agent.clip=range(1,2,0)", "must rise"),
        ("agent.clip=log(0,1)", "above 0"),
        ("agent.clip=tag(lg,interval(1,2))", "the only tag is log"),
        ("env.kwargs.size=interval(1)", "is no range"),
        ("agent.clip=loguniform(0.1,0.3)", "is no range"),
        ("env.num_envs=interval(1.5,4)", "env.num_envs must be"),
        ("env.num_envs=range(1,4.5,1.5)", "its step can't be"),
        ("env.id=interval(1,2)", "takes no number"),
        ("actor.activation=tanh,rleu", "Did you mean relu"),
        ("agent=ppo,trpo agent.clip=0.1,0.2", "applies only with"),
        ("pruning.method=gradual sparsity=0 pruning.end=0.5,0.6", "has no effect"),
        ("seed=range(3)", "give it one value"),
        (f"{RATE} agent.learning_rate=1", "only once"),
        (f"{RATE} env.id=CartPool-v1", "CartPool"),
        (f"{RATE} eval_episodes=0", "has no eval_return"),
        (f"{RATE} resume=s", "give its command again"),
        (f"{RATE} --jobs 0", "at least 1"),
        (f"{RATE} tracking.enabled=true tracking.uri=sqlite:///.", "can't be written"),
    ],
)
def test_bad_input_is_refused_before_any_trial(sparsefly, line, words):
    keys = {each.partition("=")[0] for each in line.split()}
    others = " ".join(each for each in TINY.split() if each.partition("=")[0] not in keys)
    result = sparsefly(f"search {others} {line}")
    assert (result.status, words in result.err) == (1, True), result.err
    assert not list(Path().glob("runs/*"))


def test_an_interrupted_trial_resumes_and_the_best_config_trains(
    sparsefly, no_pictures, monkeypatch
):
    def interrupt(iterations, *_):
        for _ in iterations:
            signal.raise_signal(signal.SIGINT)

    task = "env=hover env.episode_steps=12 env.pulses=0"  # fly tasks resume bit for bit
    line = f"search {task} {TINY.split(maxsplit=2)[2]} {RATE} run_dir=s --trials 2"
    with monkeypatch.context() as patch:
        patch.setattr(train, "show_progress", interrupt)
        result = sparsefly(line)
    assert (result.status, states()) == (130, ["RUNNING"])
    assert "the same command, with run_dir=s" in result.out
    assert result.out.count("To go on") == 1
    (first,) = read_metrics("s/trial-0")
    with Path("s/optuna.jsonl").open("a") as file:
        file.write('{"op_code": 4, "wor')  # as a power cut leaves it
    assert (sparsefly(line).status, states()) == (0, ["COMPLETE"] * 2)
    assert read_metrics("s/trial-0")[0] == first
    for trial in trials():
        folder = Path(f"s/trial-{trial.number}")
        assert trial.value == read_json(folder / "summary.json")["eval_return"]
        rate = read_config(folder)["agent"]["learning_rate"]
        assert rate == pytest.approx(trial.params["agent.learning_rate"], rel=1e-12)
    best = max(trials(), key=lambda trial: trial.value)
    assert sparsefly("train config=s/best.yaml run_dir=again").status == 0
    assert read_json(Path("again/summary.json"))["eval_return"] == best.value
    assert best.value > min(trial.value for trial in trials())


def test_search_and_compare_follow_periodic_evaluations(sparsefly, no_pictures):
    line = f"search {TINY} {RATE} eval_every=32 run_dir=s --trials 1 --metric area_return"
    assert sparsefly(line).status == 0
    (trial,), (a, b, c) = trials(), (row["eval/return"] for row in read_metrics("s/trial-0"))
    assert trial.intermediate_values == {3: a, 6: b}
    assert trial.value == pytest.approx((a + (a + b) / 2 + (b + c) / 2) / 3)
    (row,) = json.loads(sparsefly("compare s --metric area_return --json").out)
    assert row["value"] == trial.value == read_json(Path("s/trial-0/summary.json"))["area_return"]
    assert "eval_every is 32 there" in sparsefly(f"{line} eval_every=64").err


def test_a_metric_that_the_task_lacks_ends_the_search_with_one_message(sparsefly, no_pictures):
    result = sparsefly(f"search {TINY} {RATE} pruning.critic=true --metric eval_success")
    assert (result.status, "this task reports no success" in result.err) == (1, True)
    assert "executing job" not in result.err
    assert "To go on" not in result.out


def test_weak_trials_are_pruned_and_failed_ones_passed_over(sparsefly, scripted):
    late = [*level(0)[:5], *level(99)[5:]]
    scripted += [*map(level, (1, 5, 2)), FloatingPointError("NaN"), level(3), level(4), late]
    scripted += [level(6), level(None)]
    result = sparsefly(f"search {TINY} total_frames=100 {RATE} run_dir=s --trials 9")
    assert result.status == 0
    assert [trial.value for trial in trials()] == [1, 5, 2, None, 3, 4, 0, 6, None]
    assert states()[6:] == ["PRUNED", "COMPLETE", "FAIL"]
    assert len(read_metrics("s/trial-6")) == 3
    assert trials()[3].user_attrs["error"] == "FloatingPointError: NaN"
    rate = resolve(["config=s/best.yaml"])["agent"]["learning_rate"]
    assert rate == pytest.approx(trials()[7].params["agent.learning_rate"])


def test_reports_are_means_over_tenths_and_an_area_can_be_the_score(sparsefly, scripted):
    scripted.append([{"episode_return": step} for step in range(1, 21)])
    sparsefly(f"search {TINY} total_frames=200 {RATE} run_dir=s --trials 1 --metric area_return")
    (trial,) = trials()
    assert trial.intermediate_values == {step: 2 * step - 0.5 for step in range(1, 10)}
    assert trial.value == pytest.approx((1 + 19 * 10.5) / 20)


def test_a_changed_search_is_refused_and_a_resumed_one_draws_as_if_whole(sparsefly, scripted):
    Path("mine.yaml").write_text("agent: {clip: 0.1}")
    line = f"search {TINY} config=mine.yaml {RATE} run_dir=s --trials 2"
    scripted += [level(1), OSError(errno.ENOSPC, "No space left"), *map(level, (2, 1, 2))]
    assert (sparsefly(line).status, states()) == (1, ["COMPLETE", "RUNNING"])
    before = Path("s/optuna.jsonl").read_bytes()
    for changed, words in {
        line.replace("1e-2", "1e-1"): "to 0.01 there",
        f"{line} agent.gamma=0.9,0.99": "agent.gamma is unset there",
        f"{line} seed=1": "seed is 0 there, and 1 here",
        f"{line} env.kwargs.sutton_barto_reward=true": "sutton_barto_reward is unset there",
        f"{line} eval_episodes=2": "eval_episodes",
        f"{line} --metric area_return": "--metric",
        line.replace("config=mine.yaml", ""): "agent.clip is 0.1 there",
        f"{line} run_dir=.": "holds other files",
    }.items():
        assert words in sparsefly(changed).err
    assert Path("s/optuna.jsonl").read_bytes() == before
    assert sparsefly(f"{line} checkpoint_seconds=5").status == 0
    assert sparsefly(f"{line} run_dir=whole").status == 0
    resumed, whole = ([trial.params for trial in trials(each)] for each in ("s", "whole"))
    assert resumed == whole
    assert whole[0] != whole[1]


def test_a_trial_that_keeps_killing_its_process_is_given_up(sparsefly, scripted):
    scripted += [KeyboardInterrupt()] * 3  # which here leaves no summary, as SIGKILL does
    line = f"search {TINY} {RATE} run_dir=s --trials 1"
    assert [sparsefly(line).status for _ in range(4)] == [130, 130, 130, 1]
    assert "died 3 times" in trials()[0].user_attrs["error"]


def test_a_trial_belongs_to_one_process_at_a_time():
    (study := Study(Path("s"), Space([RATE]), "eval_return", "none", 0)).begin()
    with study.next_trial(2) as first:
        with study.next_trial(2) as second, study.next_trial(2) as third:
            assert (first.number, second.number, third) == (0, 1, None)
        with study.next_trial(2) as again:
            assert (again.number, again.params) == (1, second.params)


@pytest.mark.slow
def test_parallel_trials_outlive_sigkill_with_one_mlflow_run_each(sparsefly, no_pictures):
    from mlflow import MlflowClient

    Path("mlflow.db").write_bytes(empty_store())
    line = f"search {TINY} {RATE} total_frames=960 tracking.enabled=true"
    code = "from sparsefly.training.cli import main; raise SystemExit(main())"
    command = [sys.executable, "-c", code, *line.split(), "run_dir=s", "--jobs=2", "--trials=2"]
    process = subprocess.Popen(command, process_group=0)
    try:
        wait_until(lambda: sum(any(scan_metrics(each)) for each in Path().glob("s/trial-*")) == 2)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert "RUNNING" in states()
    assert sparsefly(f"{line} run_dir=s --trials=2").status == 0
    assert states() == ["COMPLETE"] * 2
    for folder in Path().glob("s/trial-*"):
        assert [row["frames"] for row in read_metrics(folder)] == list(range(32, 961, 32))
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("sparsefly").experiment_id])
    found = sorted((run.data.tags["trial"], run.info.status) for run in runs)
    assert found == [("0", "FINISHED"), ("1", "FINISHED")]
