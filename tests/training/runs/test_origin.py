"""`init.run`: fine-tuning, lottery tickets, and a mask with fresh weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from release.probes import RECORDED
from run_cases import BATCH, assert_identical, local_run, skip_pictures, small_trainer, train
from toys import Toy, is_unchanged, own_networks, snapshot

from sparsefly.agents import PPO, GradualPruning, UnitPruning, remove_units, replace_module
from sparsefly.agents.storage import read_state
from sparsefly.training import Trainer, build_trainer, init_from, main, read_config, resolve
from sparsefly.training.tracking.mirror import _origin as tags_of

QUIET = "backend=eager device=cpu tracking.enabled=false eval_episodes=0"
SMALL = (
    "env=hover env.num_envs=4 frames_per_batch=16 total_frames=48 agent.minibatch_size=16 "
    "agent.epochs=1 critic.hidden=[10,10] seed=5"
)
PRUNED = f"{SMALL} actor.hidden=[10,10] sparsity=0.6 critic.sparsity=0.5"
ROLES = ("actor", "critic")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)


def run(line):
    assert main(["train", *f"{QUIET} {line}".split()]) == 0


def built(line):
    return build_trainer(resolve(f"{QUIET} {line}".split()))


def last_state(folder):
    path = max(Path(folder).glob("checkpoints/0*"))
    return read_state(path, "checkpoint")["trainer"]


def masks(state):
    return {key: value for key, value in state.items() if key.endswith("_mask")}


def under(weights, masks):
    return {k: v * masks.get(f"{k}_mask", True) for k, v in weights.items()} | masks


def assert_holds(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        PRUNED,
        f"{PRUNED} actor.memory=lstm critic.memory=gru",
        f"{SMALL} agent=connectome_ppo sparsity=0.97 pruning.method=gradual",
        f"{SMALL} agent=connectome_ppo connectome.form=recurrent connectome.steps=1",
    ],
    ids=["feed-forward", "recurrent", "connectome", "circuit"],
)
def test_each_choice_of_weights_comes_under_the_final_masks(line):
    first = built(line).agent
    run(f"{line} run_dir=origin")
    saved = last_state("origin")["agent"]
    final, ticket, fresh = (
        built(f"init.run=origin init.weights={each}").agent
        for each in ("final", "initial", "random")
    )
    for role in ROLES:
        last, began = masks(saved[role]), getattr(first, role).state_dict()
        assert_holds(getattr(final, role), under(saved[role], last))
        assert_holds(getattr(ticket, role), under(began, last))
        drawn = getattr(fresh, role).state_dict()
        assert_identical(masks(drawn), last)
        for key, mask in last.items():
            weight, name = drawn[key[:-5]], key[:-5]
            assert (weight != 0).equal(mask)
            assert not (weight.sign() == began[name].sign())[mask].all() or mask.sum() < 8
        assert all(value == 0 for key, value in drawn.items() if key.endswith(".count"))
    assert_identical(dict(final.state_dict()["returns"]), saved["returns"])
    assert (ticket.return_scale, fresh.return_scale) == (1, 1)
    assert not final.optimizers[0].state


@pytest.mark.slow
def test_fine_tuning_inherits_settings_records_its_origin_and_resumes_without_it():
    run(f"{PRUNED} pruning.method=rigl shrink.hidden=[8,6] run_dir=origin")
    line = "init.run=origin init.weights=random env.pulses=0 total_frames=64"
    run(f"{line} run_dir=whole")
    config = read_config("whole")
    assert (config["env"]["pulses"], config["env"]["name"], config["seed"]) == (0, "hover", 5)
    assert config["pruning"] == read_config("origin")["pruning"]

    trainer = built(line)
    for stats in local_run(trainer, "broken", config=config).iterate(64):
        if stats.iteration == 2:
            break
    shutil.rmtree("origin")
    run("resume=broken")
    assert_identical(*(last_state(name)["agent"] for name in ("whole", "broken")))
    origin = json.loads(Path("broken/summary.json").read_text())["origin"]
    assert (origin["run"], origin["frames"]) == (str(Path("origin").absolute()), 48)
    tags = tags_of(json.loads(Path("broken/run.json").read_text()))
    assert (tags["origin.weights"], "origin.mlflow_run_id" in tags) == ("random", False)
    # Its config still has the widths from before the first run's shrinking.
    assert built("init.run=broken").agent.actor.network.layers[2].weight.shape == (6, 8)


@pytest.mark.slow
def test_a_ticket_keeps_its_masks_under_the_inherited_schedule(recwarn):
    run(f"{PRUNED} sparsity=0.613 pruning.by=fisher pruning.scope=global run_dir=origin")
    run("init.run=origin init.weights=initial run_dir=ticket")
    for role in ROLES:
        assert_identical(*(masks(last_state(name)["agent"][role]) for name in ("origin", "ticket")))
    assert not [each for each in recwarn if "further" in str(each.message)]


def test_a_ticket_has_the_initial_weights_of_the_units_that_stayed():
    def trainer():
        return small_trainer(backend="eager", options={"learning_rate": 0.1})

    first = trainer()
    w0, w1, w2 = (layer.weight.detach().clone() for layer in first.agent.actor.network.layers[:5:2])
    for resume, (each, gone) in enumerate([(first, [0, 3]), (trainer(), [1])]):
        for _ in local_run(each, "origin", resume=bool(resume)).iterate((resume + 1) * BATCH):
            remove_units(each.agent.actor, "layers.0", gone, optimizers=each.agent.optimizers)
    init_from(agent := small_trainer(7).agent, "origin", weights="initial")
    stayed, layers = [1, 4, 5, 6, 7], agent.actor.network.layers
    assert_identical([x.weight.data for x in layers[:5:2]], [w0[stayed], w1[:, stayed], w2])

    before = (agent := small_trainer(7).agent).actor.network.layers[2].weight.detach().clone()
    init_from(agent, "origin", weights="random")
    torch.testing.assert_close(agent.actor.network.layers[2].weight, before[:, :5] * 1.6**0.5)
    next(Trainer(agent, first.env, frames_per_batch=BATCH, backend="eager").iterate(1))


def test_a_users_own_modules_get_a_ticket():
    agent, env = PPO(*own_networks(recurrent=False), epochs=1), Toy()
    began = [snapshot(agent.actor), snapshot(agent.critic)]
    schedules = [GradualPruning(0.5, critic=True)]
    train(
        local_run(
            Trainer(agent, env, frames_per_batch=24, schedules=schedules, backend="eager"), "origin"
        ),
        2,
    )
    init_from(ticket := PPO(*own_networks(recurrent=False)), "origin", weights="initial")
    for role, weights in zip(ROLES, began, strict=True):
        last = masks(getattr(agent, role).state_dict())
        assert last
        assert_holds(getattr(ticket, role), under(weights, last))
    with pytest.raises(ValueError, match="trained already"):
        init_from(agent, "origin")


def test_what_does_not_fit_is_refused_by_layer():
    run(f"{PRUNED} run_dir=origin")
    for line, cause in {
        "actor.hidden=[12,10]": r"actor .* layers.0.weight is \[10, 14\] there and \[12, 14\] here",
        "critic.hidden=[10,4]": r"critic .* layers.2.weight is \[10, 10\] there and \[4, 10\] here",
        "env=plume env.num_envs=4": r"layers.0.weight is \[10, 14\] there and \[10, 9\] here",
        "actor.memory=gru": "layers.0.weight_ih_l0 is only here",
        "critic.activation=relu": "activations",
        "init.run=absent": "holds no run",
        "init.run=origin/policy.safetensors": "its folder or a checkpoint",
        "init.weights=best": "final, initial, random",
    }.items():
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            built(f"init.run=origin {line}")
    assert built("init.run=origin/checkpoints/000000000000.safetensors").agent.return_scale == 1


def test_a_refusal_leaves_the_agent_as_it_was():
    trainer = small_trainer(backend="eager", schedules=[UnitPruning((4, 4))])
    for _ in local_run(trainer, "origin").iterate(2 * BATCH):
        critic, optimizers = trainer.agent.critic.network, trainer.agent.optimizers
        replace_module(critic, "layers.0", torch.nn.Linear(14, 8), optimizers=optimizers)
    for options, cause in {
        (("sparsity", 0.5),): "layers.0.weight_mask hides weights that are active there",
        (("hidden", (9, 8)),): "layers.0.bias is",
    }.items():
        saved = snapshot((agent := small_trainer(critic=dict(options)).agent).actor)
        with pytest.raises(ValueError, match=cause):
            init_from(agent, "origin", weights="random")
        assert is_unchanged(agent.actor, saved)


@pytest.mark.parametrize("damage", [lambda own, _: own[:-9], lambda _, other: other])
def test_damaged_initial_weights_stop_only_a_ticket(damage, caplog):
    train(local_run(small_trainer(backend="eager"), "origin"), 1)
    file, other = Path("origin/initial.safetensors"), Path("origin/policy.safetensors")
    file.write_bytes(damage(file.read_bytes(), other.read_bytes()))
    with pytest.raises(ValueError, match=r"initial\.safetensors is"):
        init_from(small_trainer().agent, "origin", weights="initial")
    init_from(small_trainer().agent, "origin")
    resumed = train(local_run(small_trainer(backend="eager"), "origin", resume=True), 2)
    assert resumed.summary["frames"] == 2 * BATCH
    assert caplog.text.count("Going on without it") == 2


@pytest.mark.slow
def test_keys_that_the_origin_overrules_are_named(caplog):
    run(f"{PRUNED} run_dir=origin")
    keys = "sparsity=0.3 actor.masks=gone.npz actor.log_std=-1 critic.sparsity=0.2"
    built(f"init.run=origin agent=ppo {keys}")
    built("env=hover init.weights=random")
    named = [message.split()[0] for message in caplog.messages if "has no effect" in message]
    assert named == [*(key.split("=")[0] for key in keys.split()), "init.weights"]


@pytest.mark.slow
def test_a_sparsity_below_the_origins_is_named_and_evaluation_is_inherited():
    run(f"{PRUNED} eval_every=24 run_dir=origin")
    for index, (line, count) in enumerate([("", 0), ("sparsity=0 critic.sparsity=0.2", 2)]):
        run(f"init.run=origin {line} run_dir=new{index}")
        summary = json.loads(Path(f"new{index}/summary.json").read_text())
        assert sum("none comes back" in each for each in summary["warnings"]) == count
        assert read_config(f"new{index}")["eval_every"] == 24


def test_a_pretrained_policy_is_no_origin():
    with pytest.raises(ValueError, match="only a policy"):
        resolve(["init.run=pretrained:plume_memory"])


@pytest.mark.slow
def test_code_that_a_strangers_run_names_needs_consent():
    run(f"{PRUNED} actor.body=torch.nn:Tanh run_dir=mine")
    built("init.run=mine")
    shutil.copytree("mine", "theirs")
    with pytest.raises(ValueError, match="trust_code=true"):
        built("init.run=theirs")


@pytest.mark.slow
def test_tickets_from_origins_that_differ_in_their_seed_compare_as_one_group(capsys):
    for seed in (0, 1):
        run(f"{PRUNED} total_frames=16 seed={seed} run_dir=origin-{seed}")
        run(f"init.run=origin-${{seed}} seed={seed} init.weights=initial run_dir=tickets/{seed}")
    capsys.readouterr()
    assert main(["compare", "tickets", "--json", "--metric", "frames"]) == 0
    assert [len(row["runs"]) for row in json.loads(capsys.readouterr().out)] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparse_ppo", "lstm_trpo", "cartpole", "connectome"])
def test_a_run_of_the_release_gives_all_but_its_initial_weights(name):
    shutil.unpack_archive(RECORDED / "stored.zip", ".")
    saved = last_state(f"runs/{name}")["agent"]
    with pytest.raises(ValueError, match=r"no initial\.safetensors.*final weights or from random"):
        built(f"init.run=runs/{name} init.weights=initial")
    for weights in ("final", "random"):
        trainer = built(f"init.run=runs/{name} init.weights={weights}")
        for role in ROLES:
            found = getattr(trainer.agent, role).state_dict()
            expected = under(saved[role], masks(saved[role]))
            expected = expected if weights == "final" else masks(expected)
            assert_identical({key: found[key] for key in expected}, expected)
        next(trainer.iterate(10**6))
