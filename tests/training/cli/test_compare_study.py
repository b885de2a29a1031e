"""`compare` against a setting, against a baseline, by area, and as CSV."""

import csv
import json
import re
from itertools import count, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from sparsefly.training import resolve
from sparsefly.training.cli.tables import csv_bytes
from sparsefly.training.intervals import share_of_baseline
from sparsefly.training.runs.folder import FORMAT, config_text

CARTPOLE, CHEETAH, HOPPER = (
    f"env=gym env.id={name}" for name in ("CartPole-v1", "HalfCheetah-v5", "Hopper-v5")
)
_NUMBERS = count()


def write_runs(line, scores, rows=(), **figures):
    """A finished run for each score, with the config that `line` resolves to."""
    config = resolve(line.split())
    for seed, score in enumerate(scores):
        (folder := Path("runs", str(next(_NUMBERS)))).mkdir(parents=True)
        summary = {"status": "finished", "eval_return": score, "frames": 100} | figures
        (folder / "run.json").write_text(json.dumps({"format": FORMAT}))
        (folder / "config.yaml").write_text(config_text(config | {"seed": seed}))
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def table(result, *columns):
    assert result.status == 0, result.err
    return [tuple(row[name] for name in columns) for row in json.loads(result.out)]


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: drawn.append(figure))
    return drawn


def test_dense_runs_start_the_line_of_every_method(sparsefly, figures):
    write_runs(f"{CARTPOLE} agent=ppo", [10, 12])
    for (base, method), sparsity in product([(5, "set"), (7, "gradual")], (0.9, 0.5)):
        write_runs(f"{CARTPOLE} pruning.method={method} sparsity={sparsity}", [base - sparsity])
    write_runs(f"{CARTPOLE} sparsity=0.9 agent.clip=0.1", [1])
    result = sparsefly("compare runs --x sparsity --json --plot lines.png")
    lines = {}
    for name, x, value in table(result, "config", "x", "value"):
        lines.setdefault(name, []).append((x, value))
    assert lines == {
        "pruning.method=gradual agent.clip=0.1": [(0.9, 1)],
        "pruning.method=gradual agent.clip=0.2": [(0, 11), (0.5, 6.5), (0.9, 6.1)],
        "pruning.method=set agent.clip=0.2": [(0, 11), (0.5, 4.5), (0.9, 4.1)],
    }
    ((axes,),) = (figure.axes for figure in figures)
    assert [list(map(tuple, line.get_xydata())) for line in axes.lines] == list(lines.values())
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == list(lines)


def test_a_critic_that_keeps_in_step_stays_on_its_line(sparsefly):
    write_runs(f"{HOPPER} sparsity=0", [0])
    for sparsity in (0.5, 0.9):
        write_runs(f"{HOPPER} sparsity={sparsity} critic.sparsity=${{sparsity}}", [1])
        write_runs(f"{HOPPER} sparsity={sparsity}", [2])
    assert table(sparsefly("compare runs --x sparsity --json"), "config", "value") == [
        *(("critic.sparsity=None", value) for value in (0, 2, 2)),
        *(("critic.sparsity=${sparsity}", value) for value in (0, 1, 1)),
    ]


def test_tickets_form_a_line_though_each_has_its_own_origin(sparsefly):
    def write_ticket(sparsity, score):
        write_runs(f"{HOPPER} sparsity={sparsity}", [score])
        folder = max(Path("runs").iterdir(), key=lambda path: int(path.name))
        origin = {"settings": f"hash-{score}", "weights": "initial"}
        (folder / "run.json").write_text(json.dumps({"format": FORMAT, "origin": origin}))

    for sparsity, score in (0.5, 1), (0.9, 2):
        write_runs(f"{HOPPER} sparsity={sparsity}", [-score])
        write_ticket(sparsity, score)
    rows = table(sparsefly("compare runs --x sparsity --json"), "config", "value")
    assert rows == [
        *(("init.run=None", v) for v in (-1, -2)),
        *(("init.run=...", v) for v in (1, 2)),
    ]
    write_ticket(0.9, 3)
    assert len(set(table(sparsefly("compare runs --x sparsity --json"), "config"))) == 4


def test_a_choice_brings_its_own_keys_and_each_task_has_a_panel(sparsefly, figures):
    for task, method in product((CARTPOLE, HOPPER), ("set", "gradual", "none")):
        write_runs(f"{task} pruning.method={method}", [len(method)])
    result = sparsefly("compare runs --x pruning.method --json --plot lines.png")
    assert table(result, "config", "x", "value") == [
        (f"env.id={task}", method, len(method))
        for task, method in product(("CartPole-v1", "Hopper-v5"), ("gradual", "none", "set"))
    ]
    assert [len(axes.lines) for axes in figures[0].axes] == [1, 1]
    assert sparsefly("compare runs --x pruning.end").err.count("it has no pruning.end") == 2


def test_shares_pool_a_method_over_tasks_that_are_tuned_apart(sparsefly, figures):
    for task, scale in (CHEETAH, 1000), (CARTPOLE, 10):
        write_runs(f"{task} agent=ppo", [scale * 0.5, scale * 1.5])
        write_runs(f"{task} agent=trpo", [scale * 4, scale * 4])
        write_runs(f"{task} agent=sparse_trpo", [scale, scale])
    write_runs(f"{CHEETAH} agent=sparse_ppo", [900, 100])
    write_runs(f"{CARTPOLE} agent=sparse_ppo", [7, 20])
    write_runs(f"{CARTPOLE} agent=sparse_ppo sparsity=0.5", [7, 20])
    write_runs(f"{HOPPER} agent=sparse_ppo", [1])
    result = sparsefly("compare runs --baseline sparsity=0 --json --plot shares.png")
    expected = {"agent=ppo": 1, "agent=trpo": 1, "agent=sparse_trpo": 0.25, "agent=sparse_ppo": 0.8}
    assert dict(table(result, "config", "value")) == pytest.approx(expected)
    assert "only 1 of the 2 tasks" in result.err
    assert "no run on its task has sparsity=0" in result.err
    assert sorted(figures[0].axes[0].lines[-3].get_xdata()) == pytest.approx([0.1, 0.7, 0.9, 2])

    result = sparsefly("compare runs --baseline agent=ppo --x sparsity --json")
    assert table(result, "config", "x", "value") == [
        ("agent=sparse_trpo", 0, 4),
        ("agent=sparse_trpo", 0.9, 1),
        ("agent=sparse_ppo", 0, 1),
        ("agent=sparse_ppo", 0.9, pytest.approx(0.8)),
    ]
    by_task = table(sparsefly("compare runs --baseline sparsity=0 --x env.id --json"), "config")
    assert by_task.count(("agent=ppo sparsity=0.0",)) == 2
    assert "agent.gamma" in sparsefly("compare runs --baseline sparsity=0").out


def test_unclear_baselines_and_keys_are_refused(sparsefly):
    write_runs(f"{CARTPOLE} agent=ppo actor.hidden=[8]", [-1])
    write_runs(f"{CARTPOLE} agent=ppo actor.hidden=[16]", [4])
    write_runs(f"{CARTPOLE} agent=sparse_ppo", [2])
    for flags, words in {
        "--baseline sparsity=0": "only a positive score has shares",
        "--baseline sparsity=0 --metric frames": "choose with another --baseline",
        "--baseline sparsity=0.3": "no run has sparsity=0.3",
        "--baseline sparsty=0": "Did you mean sparsity?",
        "--x hidden": "actor.hidden or critic.hidden",
        "--x seed": "may differ in",
        "--metric area_success": "none of these runs has area_success",
        "--csv summary.json": "ends in .csv",
    }.items():
        result = sparsefly(f"compare runs {flags}")
        assert (result.status, words in result.err) == (1, True), result.err
    result = sparsefly("compare runs --baseline sparsity=0 --baseline actor.hidden=[16] --json")
    assert table(result, "value") == [(-0.25,), (1,), (0.5,)]


def test_the_stratified_interval_matches_a_plain_loop():
    rng = np.random.default_rng(0)
    tasks = [
        (rng.normal(m * s, 0.1 * s, 6), rng.normal(s, 0.2 * s, 5)) for m, s in ((1, 9), (3, 1))
    ]

    def middle(draw):
        shares = sorted(np.concatenate([draw(own) / draw(base).mean() for own, base in tasks]))
        return np.mean(shares[3:9])

    draws = [middle(lambda x: x[rng.integers(len(x), size=len(x))]) for _ in range(3000)]
    value, low, high = share_of_baseline(tasks)
    assert value == pytest.approx(middle(lambda x: x))
    assert [low, high] == pytest.approx(np.percentile(draws, [2.5, 97.5]), abs=0.08 * (high - low))
    # Of two runs, the baseline's own shares have a mean of 1 in every draw.
    assert share_of_baseline([(pair := np.array([1.0, 3.0]), pair)]) == (1, 1, 1)
    assert share_of_baseline([(pair, np.array([4.0]))]) == (0.5, None, None)
    assert share_of_baseline([(pair, np.array([0.0, 4.0]))]).high > 1e6


def test_areas_come_from_evaluations_only_if_every_run_has_them(sparsefly):
    rows = [
        {"frames": 20, "episodes": 1, "episode_return": 1},
        {"frames": 40, "episodes": 0, "episode_return": None, "eval/return": 10},
        {"frames": 60, "episodes": 3, "episode_return": 3},
        {"frames": 100, "episodes": 0, "episode_return": None, "eval/return": 20},
    ]
    write_runs("agent=ppo", [0], rows)
    line = "compare runs --metric area_return"
    assert table(sparsefly(f"{line} --json"), "value") == [((40 * 10 + 60 * 15) / 100,)]
    write_runs("agent=trpo", [0], rows[::2])
    assert table(sparsefly(f"{line} --json"), "value") == [((20 + 40 * 2 + 40 * 3) / 100,)] * 2
    assert "in training (only 1 of 2 runs have evaluations)" in sparsefly(line).out


def test_csv_keeps_numbers_as_numbers_and_text_as_text(sparsefly):
    names = {"=1+1": "'=1+1", '@é,\\"': "'@é,\\\"", "a;-2": "a;'-2", "Mar1": "'Mar1", "$_$": "'$_$"}
    for name in names:
        write_runs(f"{CARTPOLE} env.kwargs.name_of={name}", [-1 / 3])
    result = sparsefly("compare runs --x env.kwargs.name_of --csv out/t.csv --plot out/t.png")
    with Path("out/t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["env.kwargs.name_of"] for row in rows} == set(names.values()), result
    assert {(float(row["eval_return"]), row["runs"], row["low"]) for row in rows} == {
        (-1 / 3, "1", "")
    }


@given(st.text("=+-@;,\"'\t\r\n 1aé", max_size=5))
def test_no_text_becomes_a_formula_or_a_second_row(text):
    lines = csv_bytes([[1, text]]).decode("utf-8-sig").splitlines()
    assert len(lines) == 1
    for delimiter in ",;":
        (row,) = csv.reader(lines, delimiter=delimiter)
        assert not [cell for cell in row if cell.strip().startswith(tuple("=+-@"))]


def test_what_the_names_leave_out_is_listed(sparsefly):
    write_runs(f"{CARTPOLE} sparsity=0.8 agent.gamma=0.5 actor.hidden=[16]", [1])
    write_runs(f"{CARTPOLE} sparsity=0.9", [2])
    write_runs(f"{HOPPER} sparsity=0.9", [3])
    assert "also differ in agent.gamma, actor.hidden.\n" in sparsefly("compare runs").out
    assert "also differ in actor.hidden.\n" in sparsefly("compare runs --x sparsity").out


def test_a_sparsity_that_was_not_reached_is_pointed_out(sparsefly):
    write_runs(f"{CARTPOLE} sparsity=0.9", [1], actor_sparsity=0.9)
    assert "did not end at" not in sparsefly("compare runs --x sparsity").out
    write_runs(f"{CARTPOLE} sparsity=0.5", [1], actor_sparsity=0.9)
    assert "did not end at" in sparsefly("compare runs --x sparsity").out


def test_a_repeat_without_evaluations_has_no_part_in_the_areas(sparsefly):
    trained = [{"frames": 50, "episodes": 1, "episode_return": 1}]
    write_runs(CARTPOLE, [0], trained)
    write_runs(CARTPOLE, [0], [trained[0] | {"eval/return": 7}])
    assert table(sparsefly("compare runs --metric area_return --json"), "value") == [(7,)]
    assert "compare poorly" not in sparsefly("compare runs --metric area_return").out
    write_runs(HOPPER, [0], [{"frames": frames, "eval/return": 2} for frames in (30, 60, 90)])
    assert "have 1 to 3 evaluations" in sparsefly("compare runs --metric area_return").out


def test_a_critic_that_follows_the_actor_has_its_sparsity(sparsefly):
    for sparsity in 0.5, 0.9:
        line = f"{CARTPOLE} sparsity={sparsity} pruning.critic=true"
        write_runs(line, [1], actor_sparsity=sparsity, critic_sparsity=sparsity)
    rows = table(sparsefly("compare runs --x critic.sparsity --json"), "x", "critic_sparsity")
    assert rows == [(0.5, 0.5), (0.9, 0.9)]
    assert "0.90 (critic 0.90)" in sparsefly("compare runs").out


def test_drawn_values_show_the_digits_that_tell_them_apart(sparsefly):
    for value in 0.3123456, 0.5000001, 0.5000002:
        write_runs(f"{CARTPOLE} sparsity={value}", [1])
    for flags in "", "--x sparsity":
        shown = re.findall(r"0\.[35]\d+", sparsefly(f"compare runs {flags}").out)
        assert shown == ["0.3123", "0.5000001", "0.5000002"]
