import torch
from torch import nn
from sparsefly.agents import compact, remove_units, replace_module, resize_to


def build():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 2)
    )


model, images = build(), torch.randn(4, 1, 8, 8)
optimizer = torch.optim.Adam(model.parameters())

remove_units(model, "0", [3, 7], example_inputs=images, optimizers=[optimizer])
assert (model[1].num_features, model[4].in_features) == (6, 6 * 36)

model(images).square().mean().backward()
optimizer.step()

head = nn.Sequential(nn.Linear(6 * 36, 16), nn.Tanh(), nn.Linear(16, 2))
replace_module(model, "4", head, optimizers=[optimizer])

from sparsefly.agents import make_actor
from sparsefly.envs import make_env

actor = make_actor(make_env("CartPole-v1", num_envs=2), hidden=(64, 64), sparsity=0.95)
remove_units(actor, "layers.0", range(27))
compact(actor)
assert actor.network.layers[0].out_features < 37

trained = remove_units(build(), "0", [0, 1, 2], example_inputs=images)
saved = trained.state_dict()

fresh = resize_to(build(), saved)
fresh.load_state_dict(saved)
