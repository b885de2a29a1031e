import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import set_recurrent_mode
from toys import Toy, later_batch, networks

from sparsefly.agents import make_actor, make_critic
from sparsefly.agents.backends.cpu import dense, launch
from sparsefly.agents.masks.layers import masked_weight
from sparsefly.agents.networks.blueprint import describe_actor, rebuild_actor
from sparsefly.agents.networks.linearization import Linearization
from sparsefly.agents.networks.normalizer import Normalizer
from sparsefly.envs import make_env


@given(st.integers(1, 110), st.integers(1, 40), st.integers(1, 40))
def test_compiled_products_equal_float64(rows, inputs, outputs):
    x, w, b, d = map(torch.randn, [(rows, inputs), (inputs, outputs), (outputs,), (rows, outputs)])
    exact = x.double() @ w.double()
    found = dense.affine(x, w), dense.affine(x, w, b), dense.affine(x, w, d)
    wanted = exact, exact + b, exact + d, d.double().T @ x.double(), d.double().sum(0)
    for got, want in zip((*found, *dense.affine_gradients(d, x)), wanted, strict=True):
        torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=1e-5)


def test_compiled_tanh_is_accurate_and_passes_nan():
    x = torch.cat([torch.linspace(-20, 20, 40001), torch.tensor([torch.inf, torch.nan])])[None]
    exact = x.double().tanh()
    torch.testing.assert_close(dense.tanh(x).double(), exact, atol=4e-7, rtol=0, equal_nan=True)


def test_the_lstm_equals_torchs_on_each_episode():
    actor, _ = networks(Toy(), memory="lstm", memory_layers=2, sparsity=0.5)
    ours, stock = actor.network.layers[0], nn.LSTM(3, 6, num_layers=2)
    stock.load_state_dict({name: masked_weight(ours, name) for name in stock.state_dict()})
    x, keep = torch.randn(6, 2, 3), torch.ones(6, 2)
    keep[2, 0] = 0
    outputs, state = ours(x, actor.initial_state(2), keep)
    first, (second, (h, c)) = stock(x[:2, 0])[0], stock(x[2:, 0])
    torch.testing.assert_close(outputs[:, 0], torch.cat([first, second]))
    torch.testing.assert_close(outputs[:, 1], stock(x[:, 1])[0])
    torch.testing.assert_close(state["recurrent_state_h"][0], h)
    torch.testing.assert_close(state["recurrent_state_c"][0], c)


def linearised(network, inputs, cotangent, tangents):
    linear = Linearization(network)
    outputs, gradients = linear(*inputs), linear.pull(cotangent)
    return [outputs, linear.push(tangents), *(gradients[p] for p in network.parameters())]


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu"},
        {"memory": "lstm", "memory_layers": 2},
        {"memory": "lstm", "channels": (3,), "state_dependent_std": True},
    ],
    ids=str,
)
def test_linearisation_equals_autograd(options, compiled, monkeypatch):
    monkeypatch.setattr(launch, "enabled", compiled)
    env = make_env("fixation") if "channels" in options else Toy()
    network = networks(env, sparsity=0.4, **options)[0].network
    observation = torch.randn(5, 53, *network.observation_shape)
    network.normalizer.update(2 * observation + 1)
    state = {key: torch.randn_like(zeros) for key, zeros in network.initial_state(53).items()}
    inputs = observation, state, (torch.rand(5, 53) > 0.3).float()
    weights = dict(network.named_parameters())
    tangents = {name: torch.randn_like(p) for name, p in weights.items()}

    outputs, moved = torch.func.jvp(
        lambda w: torch.func.functional_call(network, w, inputs)[0], (weights,), (tangents,)
    )
    cotangent = torch.randn_like(outputs)
    gradients = torch.autograd.grad(network(*inputs)[0], list(weights.values()), cotangent)
    found = linearised(network, inputs, cotangent, {weights[n]: t for n, t in tangents.items()})
    torch.testing.assert_close(found, [outputs, moved, *gradients], atol=2e-4, rtol=1e-4)


@pytest.mark.slow
def test_kernels_agree_on_two_threads():
    network = make_actor(Toy(), memory="lstm").network
    inputs, cotangent = (torch.randn(20, 70, 3),), torch.randn(20, 70, 4)
    tangents = {p: torch.randn_like(p) for p in network.parameters()}
    single = linearised(network, inputs, cotangent, tangents)
    try:
        torch.set_num_threads(2)
        double = linearised(network, inputs, cotangent, tangents)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(double, single)


@pytest.mark.parametrize("arrangement", ["sequences", "flat", "shuffled"])
def test_recurrent_mode_repeats_the_rollout(arrangement):
    env = Toy()
    actor, _ = networks(env, memory="lstm")
    batch = later_batch(env, actor)
    if arrangement != "sequences":
        batch = batch.reshape(-1)
    if arrangement == "shuffled":
        batch = batch[torch.randperm(len(batch))]
    with set_recurrent_mode(True):
        log_prob = actor.get_dist(batch.clone()).log_prob(batch["action"])
    torch.testing.assert_close(log_prob, batch["action_log_prob"])


def test_recurrent_mode_carries_gradients_back_to_the_start_of_the_episode():
    env = Toy()
    actor, _ = networks(env, memory="lstm")
    episode = later_batch(env, actor)[1]
    observation = episode["observation"].requires_grad_()
    start = int(episode["is_init"].nonzero()[0, 0])
    with set_recurrent_mode(True):
        actor.get_dist(episode).mean[start + 3].sum().backward()
    assert observation.grad.any(1).nonzero()[:, 0].tolist() == list(range(start, start + 4))


@pytest.mark.parametrize("options", [{}, {"memory": "lstm"}], ids=str)
@pytest.mark.parametrize("discrete", [False, True])
def test_an_actor_copies_pickles_and_rebuilds_after_backward(options, discrete):
    actor, _ = networks(Toy(discrete=discrete), sparsity=0.5, **options)
    assert isinstance(actor, TensorDictModule)
    inputs = TensorDict(observation=torch.randn(4, 3), batch_size=[4])
    wanted = actor(inputs.clone())
    wanted["action_log_prob"].sum().backward()
    rebuilt = rebuild_actor(describe_actor(actor), actor.state_dict())
    for twin in (copy.deepcopy(actor), pickle.loads(pickle.dumps(actor)), rebuilt):
        assert (twin(inputs.clone()) == wanted).all()
    assert (actor(inputs[0].clone())["action"] - wanted["action"][0]).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])  # plain, and compiled
@given(st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_the_normaliser_is_exact_far_from_zero(dtype, sizes):
    data = (100 + 0.01 * torch.randn(sum(sizes) + 1, 2, dtype=dtype)).double()
    normalizer = Normalizer((2,))
    for part in data.split([1, *sizes]):
        normalizer.update(part.to(dtype))
    for bad in (torch.nan, torch.inf):
        normalizer.update(torch.tensor([[1.0, bad]], dtype=dtype))
    torch.testing.assert_close(normalizer.mean, data.mean(0))
    torch.testing.assert_close(
        normalizer.variance, data.var(0, correction=0), atol=1e-12, rtol=1e-6
    )
    torch.testing.assert_close(normalizer.frozen()(data.float()), normalizer(data.float()))


@pytest.mark.parametrize("make", [make_actor, make_critic])
def test_a_memory_span_keeps_a_cue_that_is_otherwise_lost(make):
    def left_after_50_steps(**options):
        lstm = make(Toy(), memory="lstm", **options).network.layers[0]
        lstm.weight_hh_l0.data.zero_()  # so that each cell only leaks
        state = {key: torch.ones(1, *shape) for key, shape in lstm.state_shapes.items()}
        return lstm(torch.zeros(50, 1, 3), state, torch.ones(50, 1))[1]["recurrent_state_c"]

    assert left_after_50_steps().max() < 1e-6
    kept = left_after_50_steps(memory_span=200)
    assert kept.max() <= (199 / 200) ** 50
    assert kept.median().item() == pytest.approx((100 / 101) ** 50, abs=0.1)
    with pytest.raises(ValueError, match="memory_span must be a whole number of at least 2"):
        make(Toy(), memory="lstm", memory_span=1)


@pytest.mark.parametrize("width", [8, 200])
def test_a_long_batch_run_in_parts_gives_the_modules_outputs(width):
    network = make_actor(Toy(), hidden=(width, width), sparsity=0.9).network
    observation = torch.randn(3, 700, 3)
    outputs = Linearization(network, differentiable=False)(observation)
    torch.testing.assert_close(outputs, network(observation)[0])
