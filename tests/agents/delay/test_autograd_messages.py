"""Each row of the manual's table of autograd errors is provoked by the cause that it names."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

PAGE = Path(__file__).parents[3] / "docs" / "delayed-learning.md"


def backward_after_a_step(model, x):
    waiting = model(x).sum()
    model(x).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    waiting.backward()


def step_between_two_backward_passes(model, x):
    output = model(x).sum()
    output.backward(retain_graph=True)
    torch.optim.SGD(model[2].parameters()).step()
    (-output).backward()


def reuse_the_previous_output(model, x):
    previous = model(x).sum()
    previous.backward()
    (model(x).sum() - previous).backward()


def loss_on_a_stored_output(model, x):
    model(x).detach().sum().backward()


def differentiate_a_detached_part(model, x):
    torch.autograd.grad(model[2](model[:2](x).detach()).sum(), list(model.parameters()))


def copy_old_weights_back(model, x):
    model[0].weight.copy_(torch.zeros(4, 2))


def snapshot_a_model_that_holds_an_output(model, x):
    model.previous = model(x)
    copy.deepcopy(model)


def learn_from_inference_tensors(model, x):
    with torch.inference_mode():
        stored = x + 1
    model(stored)


def backward_on_a_loss_for_each_env(model, x):
    model(x).backward()


def slice_weights_while_a_graph_lives(model, x):
    waiting = model(x).sum()
    model[0].weight.data = model[0].weight.data[:3]
    model[0].bias.data = model[0].bias.data[:3]
    model[2].weight.data = model[2].weight.data[:, :3]
    (model(x).sum() + waiting.detach()).backward()


CAUSES = [
    backward_after_a_step,
    step_between_two_backward_passes,
    reuse_the_previous_output,
    loss_on_a_stored_output,
    differentiate_a_detached_part,
    copy_old_weights_back,
    snapshot_a_model_that_holds_an_output,
    learn_from_inference_tensors,
    backward_on_a_loss_for_each_env,
    slice_weights_while_a_graph_lives,
]


def documented_messages():
    table = PAGE.read_text(encoding="utf-8").partition("## Autograd errors")[2]
    return re.findall(r"^\| `(.+?)` \|", table, flags=re.MULTILINE)


@pytest.mark.parametrize(
    ("cause", "message"),
    list(zip(CAUSES, documented_messages(), strict=True)),
    ids=[cause.__name__ for cause in CAUSES],
)
def test_the_cause_gives_the_documented_message(cause, message):
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    with pytest.raises(RuntimeError, match=re.escape(message)):
        cause(model, torch.randn(3, 2))
