"""What is remembered about a network goes with any change to it, and with the network itself."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from toys import Toy, networks

from sparsefly.agents import PPO
from sparsefly.agents.backends.snapshot import remembered
from sparsefly.training import Trainer

CHANGES = {
    "hook": lambda a, layer: layer.register_forward_hook(lambda *_: None),
    "method": lambda a, layer: setattr(layer, "forward", layer.forward),
    "layer": lambda a, layer: a.network.layers.__setitem__(1, nn.ReLU()),
    "equal parameter": lambda a, layer: setattr(layer, "bias", nn.Parameter(layer.bias.data)),
    "data": lambda a, layer: setattr(layer.weight, "data", layer.weight.data.clone()),
    "mask": lambda a, layer: setattr(layer, "weight_mask", layer.weight_mask.clone()),
    "frozen": lambda a, layer: layer.bias.requires_grad_(False),
    "double": lambda a, layer: a.double(),
    "class": lambda a, layer: parametrize.register_parametrization(layer, "bias", nn.Identity()),
    "head": lambda a, layer: setattr(a.head, "mask_key", "mask"),
    "distribution": lambda a, layer: a[-1].distribution_kwargs.update(upscale=2),
    "execution": lambda a, layer: setattr(layer, "execution", "sparse"),
    "contents": lambda a, layer: setattr(a, "__dict__", vars(copy.deepcopy(a))),
    "array": lambda a, layer: setattr(layer, "in_features", torch.ones(2)),
}


def new(_):
    return object()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_new_values_are_not(change):
    actor = networks(Toy(), sparsity=0.5)[0]
    first, layer = remembered(actor, new), actor.network.layers[0]
    layer.weight.data.normal_()
    layer.weight_mask.fill_(True)
    assert remembered(actor, new) is first
    CHANGES[change](actor, layer)
    assert remembered(actor, new) is not first


def test_trained_networks_are_collected():
    env = Toy(64)
    trainer = Trainer(PPO(*networks(env)), env, frames_per_batch=512)
    list(trainer.iterate(1024))
    left = list(map(weakref.ref, [trainer.agent.actor, *trainer.agent.parameters()]))
    del trainer
    for _ in range(3):
        gc.collect()
    assert not any(each() is not None for each in left)
