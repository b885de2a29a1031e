"""The critic has a sparsity and masks of its own."""

import json

import numpy as np
import pytest
import torch
from run_cases import local_run, skip_pictures, small_trainer, train
from torch import nn

from sparsefly.agents import GradualPruning, apply_masks, remove_units, replace_module
from sparsefly.agents.masks.census import Census, count_by_layer
from sparsefly.training import build_trainer, read_metrics, resolve
from sparsefly.training.runs.plots import plot_learning_curve, plot_masks

SMALL = (
    "agent=ppo env=hover env.num_envs=4 frames_per_batch=16 agent.minibatch_size=16 backend=eager "
    "actor.hidden=[10,10] critic.hidden=[10,10] agent.epochs=1 device=cpu"
)


def built(line):
    return build_trainer(resolve(f"{SMALL} {line}".split()))


def masks_of(model):
    return {key: each.clone() for key, each in model.state_dict().items() if key.endswith("_mask")}


def masked_share(model):
    masks = masks_of(model).values()
    return 1 - sum(int(m.sum()) for m in masks) / sum(m.numel() for m in masks) if masks else 0.0


@pytest.mark.parametrize("method", ["none", "gradual", "set", "rigl"])
@pytest.mark.parametrize(("actor", "critic"), [(0.8, 0.5), (0.0, 0.6), (0.6, 0.0)])
def test_each_network_ends_at_its_own_sparsity(method, actor, critic):
    trainer = built(f"pruning.method={method} sparsity={actor} critic.sparsity={critic}")
    first = masks_of(trainer.agent.critic)
    *_, last = trainer.iterate(48)
    found = [masked_share(trainer.agent.actor), masked_share(trainer.agent.critic)]
    assert found == pytest.approx([actor, critic], abs=0.005)
    assert [last.actor_sparsity, last.critic_sparsity] == found
    has_moved = any(not first[k].equal(v) for k, v in masks_of(trainer.agent.critic).items())
    assert has_moved == (method != "none" and critic > 0)


def test_masks_come_from_files_and_move_only_when_asked(tmp_path):
    np.savetxt(file := tmp_path / "mask.csv", np.eye(10), delimiter=",")
    line = f"critic.masks=[null,{file},null] pruning.method=set"
    for more, stays in (("sparsity=0.5", True), ("pruning.critic=true", False)):
        trainer = built(f"{line} {more}")
        list(trainer.iterate(48))
        mask = trainer.agent.critic.network.layers[2].weight_mask
        assert (int(mask.sum()), mask.equal(torch.eye(10).bool())) == (10, stays)


def test_a_checkpoint_gives_each_network_its_own_masks(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    for name, line in {"both": "sparsity=0.5 critic.sparsity=0.7", "dense": ""}.items():
        train(local_run(built(line), tmp_path / name), 1)
    source, file = built("sparsity=0.5 critic.sparsity=0.7"), "checkpoints/000000000032.safetensors"
    copy = built(f"seed=1 actor.masks={tmp_path}/both/{file} critic.masks={tmp_path}/both/{file}")
    for role in ("actor", "critic"):
        torch.testing.assert_close(*(masks_of(getattr(t.agent, role)) for t in (source, copy)))
    for path, cause in {"both/policy.safetensors": "no critic", f"dense/{file}": "dense"}.items():
        with pytest.raises(ValueError, match=cause):
            built(f"critic.masks={tmp_path}/{path}")


def test_the_summary_and_the_pictures_show_the_critic(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    trainer = small_trainer(schedules=[GradualPruning(0.5, critic_sparsity=0.75)], backend="eager")
    train(local_run(trainer, tmp_path), 3)
    summary = json.loads((tmp_path / "summary.json").read_text())
    active = sum(int(mask.sum()) for mask in masks_of(trainer.agent.critic).values())
    assert (summary["critic_sparsity"], summary["critic_active_weights"]) == (0.75, active)
    titles = [axes.get_title().split(":")[0] for axes in plot_masks(trainer.agent).axes]
    assert titles == ["actor"] * 3 + ["critic"] * 3
    lines = {line.get_label(): line for line in plot_learning_curve(tmp_path).axes[-1].lines}
    logged = [row["critic_sparsity"] for row in read_metrics(tmp_path)]
    assert list(lines["critic"].get_ydata()) == logged


def test_a_census_counts_again_after_each_kind_of_change_and_only_then():
    model, census = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), Census()
    for change in (
        lambda: None,
        lambda: apply_masks(model, {"0.weight": torch.eye(4, 3)}),
        lambda: apply_masks(model, {"0.weight": [1, 0, 0]}),
        lambda: model[0].weight_mask.data[0].fill_(False),
        lambda: remove_units(model, "0", [1], example_inputs=torch.zeros(1, 3)),
        lambda: replace_module(model, "2", nn.Linear(3, 5)),
        lambda: model.append(nn.Linear(5, 1)),
    ):
        change()
        assert census.update(model)
        assert census.layers == count_by_layer(model)
        model(torch.ones(1, 3)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        assert not census.update(model)
