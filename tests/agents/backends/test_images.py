"""Small convolutional networks run in kernels, which give what torch gives in float64."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from sparsefly.agents import PPO, TRPO, make_actor, make_critic
from sparsefly.agents.backends import Backend
from sparsefly.agents.backends.check import Declined, randomised
from sparsefly.agents.backends.cpu import convolution, epochs, flat, wide
from sparsefly.agents.backends.cpu.chain import joined
from sparsefly.agents.backends.cpu.images import ImageFront
from sparsefly.agents.backends.cpu.layout import layout_of
from sparsefly.envs import make_env
from sparsefly.training import Trainer

GRID = spaces.Box(0, 255, (6, 7, 3), np.uint8)
PLANES = spaces.Box(-1, 1, (2, 9, 9))
MIXED = spaces.Dict(a=GRID, b=spaces.Discrete(4), c=PLANES)


class Pictures(gym.Env):
    def __init__(self, sees, does):
        self.observation_space, self.action_space = copy.deepcopy((sees, does))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        return self.observation_space.sample(), float(np.sum(action)), self.age == 5, False, {}


def env_of(sees=GRID, does=None):
    return make_env(partial(Pictures, sees, does or spaces.Discrete(3)), num_envs=4, seed=0)


NETWORKS = {
    "the default": (GRID, {}),
    "bytes, in three layers": (
        GRID,
        {"normalize": False, "convolutions": [(5, 2, 1), (20, 3, 1), (33, 2, 1)], "hidden": (130,)},
    ),
    "channels first, with a stride": (
        PLANES,
        {"convolutions": [(9, 2, 1), (4, 3, 2)], "activation": "relu", "sparsity": 0.6},
    ),
    "no channels": (spaces.Box(0, 255, (8, 5), np.uint8), {"hidden": (7, 6, 5)}),
    "stacked frames": (spaces.Box(0, 1, (2, 5, 5, 3)), {"activation": "relu", "hidden": (200,)}),
    "two images and a choice": (MIXED, {"sparsity": 0.3}),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_outputs_and_gradients_are_those_of_autograd(name, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    sees, options = NETWORKS[name]
    actor = randomised(make_actor(env_of(sees), **options))  # also under the masks
    layout, exact = layout_of(actor, "actor", None), copy.deepcopy(actor.network).double()
    front = ImageFront(layout.branches, layout.links[0])
    front.set_weights(weights := joined(front.parameters))
    layers = list(exact.layers)
    last = next(n for n, layer in enumerate(layers) if isinstance(layer, torch.nn.Linear)) + 2
    hidden = torch.nn.Sequential(*layers[:last])
    for rows in (1, 301, 17):
        x = 50 * torch.rand(rows, *exact.observation_shape)
        close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
        close(flat.evaluator(layout)(x.flatten(1).numpy()), exact(x.double()[None])[0][0].detach())
        scaled = x if exact.normalizer is None else actor.network.normalizer(x)
        wanted = hidden(scaled.double())
        close(front.forward(scaled.flatten(1).numpy()), wanted.detach())
        front.backward((d := torch.randn(wanted.shape)).numpy(), gradient := np.empty_like(weights))
        close(gradient, joined(torch.autograd.grad(wanted, [*hidden.parameters()], d.double())))


def test_a_nan_is_not_skipped_as_a_zero():
    actor = make_actor(env_of(), activation="relu")
    x = np.zeros((2, 6 * 7 * 3), np.float32)
    x[1, 40] = np.nan
    outputs = flat.evaluator(layout_of(actor, "actor", None))(x)
    assert np.isnan(outputs).all(1).tolist() == [False, True]


def train(backend, change=lambda network: None, algorithm=PPO, sees=GRID, does=None):
    torch.manual_seed(0)
    env = env_of(sees, does)
    # A saturated tanh leaves gradients that are all rounding, which Adam would magnify.
    options = {"hidden": (6,), "convolutions": [(4, 3, 1)], "activation": "relu"}
    actor = make_actor(env, sparsity=0.3, **options)
    change(actor.network)
    agent = algorithm(actor, make_critic(env, **options))
    trainer = Trainer(agent, env, frames_per_batch=32, backend=backend)
    list(trainer.iterate(64))
    return trainer


def assert_same(fast, eager):
    for role in ("actor", "critic"):
        found, wanted = (getattr(each.agent, role).state_dict() for each in (fast, eager))
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "path"),
    [(PPO, epochs.PPOEpochs), (partial(TRPO, damping=1.0, cg_steps=3), epochs.CriticEpochs)],
)
def test_training_on_a_dict_with_images_gives_what_eager_gives(algorithm, path, monkeypatch):
    served, choose = set(), Backend._choose
    monkeypatch.setattr(Backend, "_choose", lambda *a: served.add(type(p := choose(*a))) or p)
    run = partial(train, algorithm=algorithm, sees=MIXED, does=spaces.Box(-1, 1, (2,)))
    assert_same(fast := run("auto"), run("eager"))
    assert path in served
    assert fast.backend_notes == []


def _padded(network):
    network.layers[1].padding, network.layers[1].dilation = (1, 1), (2, 2)


CHANGES = {
    "layers.1 has a hook": lambda n: n.layers[1].register_forward_hook(lambda *a: 2 * a[2]),
    "layers.2 is a ELU": lambda n: n.layers.__setitem__(2, nn.ELU()),
    "layers.1 has an option": _padded,
    "normalizer has a hook": lambda n: n.normalizer.register_forward_hook(lambda *a: -a[2]),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_layer_takes_effect_and_is_named(reason):
    assert_same(fast := train("auto", CHANGES[reason]), train("eager", CHANGES[reason]))
    assert any(reason in note for note in fast.backend_notes)


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "place"), [(convolution, -2), (wide, -1)])
def test_a_kernel_that_is_off_by_a_hundredth_steps_aside(owner, place, monkeypatch):
    kernel = getattr(owner, name := "_multiply" if owner is wide else "_backward")

    def wrong(*args):
        kernel(*args)
        args[place][:] *= 1.01

    monkeypatch.setattr(owner, name, wrong)
    assert_same(fast := train("auto"), train("eager"))
    assert any("failed its self-check" in note for note in fast.backend_notes)


@pytest.mark.parametrize(
    ("sees", "options"),
    [
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), {}),
        (GRID, {"memory": "lstm"}),
        (GRID, {"hidden": ()}),
        (GRID, {"body": nn.Flatten()}),
    ],
)
def test_other_networks_stay_with_torch_and_need_no_notice(sees, options):
    with pytest.raises(Declined) as declined:
        layout_of(make_actor(env_of(sees), **options), "actor", None)
    assert declined.value.args == ()
