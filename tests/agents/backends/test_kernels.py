"""Each written-out derivative against autograd in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Toy, networks

from sparsefly.agents import make_actor
from sparsefly.agents.backends import Backend
from sparsefly.agents.backends.check import random_steps
from sparsefly.agents.backends.cpu import dense, gemm
from sparsefly.agents.backends.cpu.launch import kernel
from sparsefly.agents.backends.linearization import LinearizedFisher
from sparsefly.agents.natural.fisher import policy_fisher
from sparsefly.agents.networks.cells import CELLS
from sparsefly.agents.seam import using
from sparsefly.envs import make_env

NETWORKS = [
    {"activation": "relu"},
    *({"memory": name, "memory_layers": 2} for name in CELLS),
    {"memory": "lstm", "channels": (3,), "state_dependent_std": True},
]


@kernel
def multiply(start, a, b, out):
    gemm.multiply(start, a, b, out)


@given(st.integers(1, 110), st.integers(1, 40), st.integers(1, 150))
def test_compiled_products_equal_float64(rows, inputs, outputs):
    x, w, b, d = map(torch.randn, [(rows, inputs), (inputs, outputs), (outputs,), (rows, outputs)])
    exact = x.double() @ w.double()
    for start, wanted in ((d[:0], exact), (b[None], exact + b), (d, exact + d)):
        multiply(start.numpy(), x.numpy(), w.numpy(), (found := torch.empty_like(d)).numpy())
        torch.testing.assert_close(found.double(), wanted, atol=1e-4, rtol=1e-5)


def test_compiled_tanh_is_accurate_and_passes_nan():
    x = torch.cat([torch.linspace(-20, 20, 40001), torch.tensor([torch.inf, torch.nan])])
    dense.write_tanh(x.numpy(), (found := torch.empty_like(x)).numpy())
    torch.testing.assert_close(found.double(), x.double().tanh(), atol=4e-7, rtol=0, equal_nan=True)


def problem(options):
    env = make_env("fixation") if "channels" in options else Toy()
    actor = networks(env, sparsity=0.4, **options)[0]
    steps = random_steps(53, 5, actor)
    actor.network.normalizer.update(2 * steps["observation"] + 1)
    exact = steps.apply(lambda x: x.double() if x.is_floating_point() else x)
    return actor, steps, copy.deepcopy(actor).double(), exact


def derivatives(actor, steps):
    """The outputs, their gradients, and the gradients of a penalty on those."""
    network, observation = actor.network, steps["observation"].transpose(0, 1)
    state = {key: steps[key][:, 0] for key in network.state_shapes}
    outputs, last = network(observation, state, ~steps["is_init"][..., 0].T)
    loss = sum(x.sin().mean() for x in (outputs, *last.values()))
    weights = list(network.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    again = torch.autograd.grad(loss, weights, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in again), weights)
    return [outputs, *last.values(), *first, *second]


@pytest.mark.parametrize("options", NETWORKS[1:], ids=str)
def test_the_cell_node_gives_first_and_second_derivatives(options):
    actor, steps, twin, exact = problem(options)
    with using(backend := Backend()):
        found = derivatives(actor, steps)
    assert backend.name(torch.device("cpu")) == "numba"
    wanted = derivatives(twin, exact)  # outside `using`, a module is plain torch
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # compiled, and as on a GPU
@pytest.mark.parametrize("options", NETWORKS, ids=str)
def test_fisher_products_equal_plain_double_backward(options, dtype):
    actor, steps, twin, exact = problem(options)
    actor, steps = (actor, steps) if dtype is torch.float32 else (twin, exact)
    weight, vector = torch.rand(53, 5), torch.randn(sum(p.numel() for p in actor.parameters()))
    with using(Backend()):
        fisher = policy_fisher(actor, steps, weight.to(dtype), 0.0)
        found = fisher @ vector.to(dtype)
    assert isinstance(fisher, LinearizedFisher) == ("channels" not in options)
    with using(Backend(is_eager=True)):
        wanted = policy_fisher(twin, exact, weight.double(), 0.0) @ vector.double()
    tolerance = 1e-5 if dtype is torch.float32 else 1e-12
    assert (found - wanted).abs().max() < tolerance * wanted.abs().max()


@pytest.mark.slow
def test_kernels_agree_on_two_threads():
    actor = make_actor(Toy(), memory="lstm")
    steps, vector = (
        random_steps(70, 20, actor),
        torch.randn(sum(map(torch.numel, actor.parameters()))),
    )
    single = LinearizedFisher(actor, steps, torch.ones(70, 20), 0.0) @ vector
    try:
        torch.set_num_threads(2)
        double = LinearizedFisher(actor, steps, torch.ones(70, 20), 0.0) @ vector
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(double, single)
