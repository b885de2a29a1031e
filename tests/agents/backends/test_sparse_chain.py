"""Sparse layers that run as one node, against dense float64 ones."""

from itertools import pairwise

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from toys import Toy

from sparsefly.agents import SparseLinear, SparseSequential, apply_masks, make_critic, set_execution
from sparsefly.agents.backends import Backend
from sparsefly.agents.backends.cpu import sparse_chain
from sparsefly.agents.seam import using

BACKEND = Backend()


def linear(kind, inputs, outputs, density=0.3):
    mask = torch.rand(outputs, inputs) < density
    if kind == "listed":
        post, pre = mask.nonzero()[torch.randperm(int(mask.sum()))].T
        return SparseLinear(inputs, outputs, inputs=pre, outputs=post, bias=False)
    layer = apply_masks(nn.Linear(inputs, outputs), {"weight": mask})
    set_execution(layer, kind)
    nn.init.normal_(layer.weight, std=inputs**-0.5)  # what is stored under the mask must not act
    return layer


def three(kinds=("auto", "sparse", "listed"), sizes=(5, 40, 37, 3), density=0.3):
    a, b, c = (linear(k, *pair, density) for k, pair in zip(kinds, pairwise(sizes), strict=True))
    return nn.Sequential(a, nn.Tanh(), b, nn.ReLU(), c)


def fast(layers, x):
    with using(BACKEND):
        out = SparseSequential(*layers)(x)
    assert not BACKEND.notes
    return out


def dense(layers, x):
    x = x.double()
    for layer in layers:
        if isinstance(layer, SparseLinear):
            zeros = x.new_zeros(layer.out_features, layer.in_features)
            x = F.linear(x, zeros.index_put(tuple(layer.edges.long()), layer.values.double()))
        elif isinstance(layer, nn.Linear):
            weight, bias = layer.parameters()
            x = F.linear(x, weight.double() * layer.weight_mask, bias.double())
        else:
            x = layer(x)
    return x.float()


def derivatives(run, layers, x, order=1):
    leaves = [leaf for leaf in (x, *layers.parameters()) if leaf.requires_grad]
    found = [run(layers, x)]
    for left in range(order, 0, -1):
        loss = sum(each.sin().sum() for each in found)
        found += torch.autograd.grad(loss, leaves, create_graph=left > 1, materialize_grads=True)
    return found


def is_chain(out):
    return isinstance(out.grad_fn, sparse_chain._Chain._backward_cls)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 90), min_size=5, max_size=5),
    kinds=st.lists(st.sampled_from(["sparse", "listed", "auto", "dense"]), min_size=1, max_size=4),
    between=st.lists(
        st.sampled_from([nn.Tanh, nn.ReLU, nn.GELU, nn.Sequential]), min_size=4, max_size=4
    ),
    rows=st.sampled_from([0, 1, 3, 16, 17, 32, 33, 64, 65, 150]),
    density=st.sampled_from([0.3, 0.02, 1.0, 0.0]),
    order=st.sampled_from([1, 2]),
    to_input=st.booleans(),
)
@example([7, 80, 65, 48, 2], ["auto", "sparse", "listed", "auto"], [nn.Tanh] * 4, 150, 0.3, 1, True)
@example([33, 80, 65, 48, 2], ["listed", "sparse", "sparse"], [nn.ReLU] * 4, 17, 0.3, 2, False)
def test_outputs_and_derivatives(sizes, kinds, between, rows, density, order, to_input):
    layers = nn.Sequential()
    for kind, pair, activation in zip(kinds, pairwise(sizes), between, strict=False):
        layers.extend([linear(kind, *pair, density), activation()])
    x = torch.randn(rows, sizes[0], requires_grad=to_input)
    found, wanted = (derivatives(run, layers, x, order) for run in (fast, dense))
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs, atol=1e-4 * (1 + theirs.norm().item()), rtol=0)


def test_it_is_one_node_whose_output_is_an_ordinary_tensor():
    layers, x = three(), torch.randn(70, 5)
    out = fast([layers], x)
    assert is_chain(out)
    assert out.grad_fn.needs_input_grad[1:] == (False, *[True] * 5, False)
    out.view(-1).mul_(2).sum().backward()
    assert_close(
        layers[0].bias.grad, torch.autograd.grad(2 * dense(layers, x).sum(), layers[0].bias)[0]
    )


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_axes_with_no_trainer(batch):
    layers, x = SparseSequential(nn.Identity(), *three()), torch.randn(*batch, 5)
    out = layers(x)
    assert is_chain(out._base)
    assert_close(out, dense(layers, x))


def test_a_built_in_network_is_one_node_within_an_agent_alone():
    network = make_critic(Toy(), hidden=(40, 40), sparsity=0.5).network
    set_execution(network.layers[2], "sparse")
    plain = network(x := torch.randn(2, 9, 3))[0]
    with using(BACKEND):
        out = network(x)[0]
    assert is_chain(out._base)
    assert len(out._base.grad_fn.links) == 3
    assert not is_chain(plain._base)
    assert_close(out, plain)


def test_transforms_get_the_layers_one_by_one():
    layers, x = SparseSequential(*three()), torch.randn(4, 5)
    wanted = torch.func.jacrev(lambda x: dense(layers, x))(x)
    assert_close(torch.func.jacfwd(layers)(x), wanted)
    assert_close(torch.fx.symbolic_trace(layers)(x), dense(layers, x))


def test_a_layer_that_is_used_twice_and_batched_gradients():
    layer, x = linear("listed", 9, 9), torch.randn(4, 9, requires_grad=True)
    layers = nn.Sequential(layer, nn.Tanh(), layer, nn.GELU(), layer)
    assert_close(*(derivatives(run, layers, x, 2) for run in (fast, dense)), atol=1e-4, rtol=1e-4)
    grads = torch.randn(3, 4, 9)
    found, wanted = (
        torch.autograd.grad(run(layers, x), [x, layer.values], grads, is_grads_batched=True)
        for run in (fast, dense)
    )
    assert_close(found, wanted)


@pytest.mark.parametrize("place", range(5))
def test_a_hook_is_called(place):
    layers, x = three(), torch.randn(8, 5)
    layers[place].register_forward_hook(lambda _layer, _inputs, out: 2 * out)
    assert_close(fast(layers, x), layers(x))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_step_between_forward_and_backward_is_allowed_as_when_dense(create_graph):
    layers, x = three(["sparse"] * 3), torch.randn(8, 5, requires_grad=True)
    losses = [run(layers, x).square().sum() for run in (fast, dense)]
    with torch.no_grad():
        for parameter in layers.parameters():
            parameter.add_(1.0)
    assert_close(*(torch.autograd.grad(loss, x, create_graph=create_graph) for loss in losses))


def test_what_does_not_fit_never_reaches_a_kernel():
    with pytest.raises(ValueError, match="takes 5 features"):
        fast(three(["sparse"] * 3), torch.randn(8, 6))
    with pytest.raises(ValueError, match="takes 7 features"):
        fast([linear("sparse", 5, 6), nn.Tanh(), linear("sparse", 7, 2)], torch.randn(8, 5))
    with pytest.raises(ValueError, match=r"should be torch\.float64"):
        fast([linear("sparse", 5, 6), linear("sparse", 6, 2).double()], torch.randn(8, 5))
    (layers := three())[2].bias.data = torch.zeros(2)
    with pytest.raises(ValueError, match="the bias should have shape"):
        fast(layers, torch.randn(8, 5))


def test_a_kept_graph_keeps_its_activations_through_later_calls():
    layers, x = three(), torch.randn(70, 5, requires_grad=True)
    kept, wanted = fast(layers, x).sum(), torch.autograd.grad(dense(layers, x).sum(), x)
    for rows in (70, 3, 200):
        derivatives(fast, layers, torch.randn(rows, 5))
        assert_close(torch.autograd.grad(kept, x, retain_graph=True), wanted)


def test_nan_stays_in_its_sample():
    layers, x = three(density=1.0), torch.randn(70, 5)
    x[66, 2] = torch.nan
    assert fast(layers, x).isnan().any(1).nonzero().tolist() == [[66]]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 20, 333])
def test_results_do_not_depend_on_the_thread_count(rows):
    layers, x = three(sizes=(20, 700, 500, 30)), torch.randn(rows, 20, requires_grad=True)
    grad, before, results = torch.randn(rows, 30), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            out = fast(layers, x)
            results.append([out, *torch.autograd.grad(out, [x, *layers.parameters()], grad)])
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_close(result, results[0], atol=0, rtol=0)
