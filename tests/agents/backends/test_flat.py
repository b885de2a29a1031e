import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Toy, later_batch, networks

from sparsefly.agents import PPO, TRPO, make_actor, make_critic
from sparsefly.agents.backends.cpu import epochs as flat
from sparsefly.agents.backends.cpu import launch


@pytest.fixture
def flat_epochs(monkeypatch):
    made, store = [], flat.FlatEpochs.store
    monkeypatch.setattr(flat.FlatEpochs, "store", lambda self: made.append(store(self)))
    return made


@given(
    discrete=st.booleans(),
    sparsity=st.sampled_from([0.0, 0.6]),
    activation=st.sampled_from(["tanh", "relu"]),
    size=st.sampled_from([None, 7, 54]),
    algorithm=st.sampled_from(
        [
            partial(PPO, entropy_weight=0.02, weight_decay=0.3, recompute_advantages=True),
            partial(PPO, max_grad_norm=None, value_weight=0.1, clip=0.02),
            partial(PPO, max_kl=2e-3, epochs=8),
            partial(TRPO, damping=1.0),
        ]
    ),
)
def test_it_equals_torchs_adam_on_plain_gradients(
    flat_epochs, discrete, sparsity, activation, size, algorithm
):
    torch.manual_seed(0)
    env = Toy(discrete=discrete)
    pair = networks(env, sparsity=sparsity, activation=activation)
    batch = later_batch(env, pair[0])
    results = []
    for compiled in (True, False):
        flat_epochs.clear()
        agent = algorithm(*copy.deepcopy(pair), minibatch_size=size, learning_rate=3e-3)
        torch.manual_seed(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch, "enabled", compiled)
            metrics = [agent.update(batch, progress) for progress in (0.0, 0.5)]
        assert bool(flat_epochs) == compiled
        state = agent.state_dict()
        names = ("value_loss", "policy_loss", "kl", "entropy", "grad_norm", "gradient_steps")
        figures = [float(each.get(name, 0)) for each in metrics for name in names]
        results.append([state["actor"], state["critic"], state["optimizers"][0]["state"], figures])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda adam: torch.optim.lr_scheduler.StepLR(adam, 1),
        lambda adam: adam.register_step_post_hook(lambda *_: None),
        lambda adam: adam.param_groups[0].update(maximize=True),
        lambda adam: adam.param_groups[0]["params"].pop(),
    ],
)
def test_an_optimiser_that_was_changed_takes_its_own_steps(flat_epochs, change):
    env = Toy()
    agent = PPO(make_actor(env), make_critic(env))
    change(agent.optimizers[0])
    for _ in range(2):  # the first update always makes Adam's state the plain way
        assert agent.update(later_batch(env, agent.actor))["gradient_steps"] == 16
    assert not flat_epochs


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(flat_epochs):
    env = Toy()
    agent = PPO(*networks(env), epochs=1)
    agent.update(batch := later_batch(env, agent.actor))
    batch["next", "reward"][0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        agent.update(batch)
    assert flat_epochs
    assert all(p.isfinite().all() for p in agent.optimizers[0].param_groups[0]["params"])
