import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import func, nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F

from sparsefly.agents.backends import Backend
from sparsefly.agents.masks.apply import apply_masks
from sparsefly.agents.masks.layers import set_execution
from sparsefly.agents.masks.sparse_linear import SparseLinear
from sparsefly.agents.seam import using


def masked(inputs=6, outputs=5, density=0.4, execution="sparse"):
    mask = torch.rand(outputs, inputs) < density
    layer = apply_masks(nn.Linear(inputs, outputs), {"weight": mask})
    nn.init.normal_(layer.weight)  # what is stored under the mask must not act
    set_execution(layer, execution)
    return layer


def listed(inputs=6, outputs=5, edges=12):
    places = torch.randperm(inputs * outputs)[:edges]
    layer = SparseLinear(inputs, outputs, inputs=places % inputs, outputs=places // inputs)
    nn.init.normal_(layer.bias)
    return layer


def as_function(layer):
    names = [name for name, _ in layer.named_parameters()]
    return lambda w, b, x: func.functional_call(layer, dict(zip(names, (w, b), strict=True)), x)


def as_dense_function(layer):
    if isinstance(layer, SparseLinear):
        zeros, places = (
            torch.zeros(layer.out_features, layer.in_features),
            tuple(layer.edges.long()),
        )
        return lambda w, b, x: F.linear(x, zeros.index_put(places, w), b)
    return lambda w, b, x: F.linear(x, w * layer.weight_mask, b)


def expected(layer, x):
    return as_dense_function(layer)(*layer.parameters(), x)


both_layers = pytest.mark.parametrize("make", [masked, listed])
ALL = (0, 1, 2)


def loss_of(f):
    return lambda *args: f(*args).sin().sum()


def backward(f, *args):
    args = [arg.clone().requires_grad_() for arg in args]
    return torch.autograd.grad(f(*args).relu_().square().sum(), args)


TRANSFORMS = {
    "call": lambda f, *args: f(*args),
    "backward": backward,
    "jvp": lambda f, *args: func.jvp(f, args, tuple(arg.cos() for arg in args)),
    "jvp of the bias": lambda f, w, b, x: func.jvp(lambda b: f(w, b, x), (b,), (b,)),
    "vjp": lambda f, *args: torch.no_grad()(func.vjp(f, *args)[1])(f(*args)),
    "hessian": lambda f, *args: func.hessian(loss_of(f), ALL)(*args),
    "vmap": lambda f, w, b, x: func.vmap(f, (None, None, -1))(w, b, torch.stack([x, -x], -1)),
    "jacobian": lambda f, *args: torch.autograd.functional.jacobian(f, args, vectorize=True),
}


@both_layers
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_equals_the_dense_layer(make, name, batch):
    layer = make()
    args = *(p.detach() for p in layer.parameters()), torch.randn(*batch, 6)
    result = TRANSFORMS[name](as_function(layer), *args)
    reference = TRANSFORMS[name](as_dense_function(layer), *args)
    torch.testing.assert_close(result, reference, atol=1e-4, rtol=1e-4)
    assert layer(args[2]).shape == (*batch, 5)


@both_layers
def test_derivatives_equal_finite_differences(make):
    layer = make().double()
    args = *layer.parameters(), torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    assert gradcheck(as_function(layer), args, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(as_function(layer), args, check_fwd_over_rev=True, fast_mode=True)


@both_layers
def test_an_ensemble_with_different_topologies(make):
    layers, x = [make(), make()], torch.randn(3, 6)
    run = func.vmap(lambda *state: func.functional_call(layers[0], state, x))
    torch.testing.assert_close(
        run(*func.stack_module_state(layers)), torch.stack([expected(m, x) for m in layers])
    )


@both_layers
def test_a_silent_change_of_topology_is_noticed(make):
    layer, x = make(), torch.randn(3, 6)
    with torch.inference_mode():
        before = layer(x)
    next(layer.buffers()).data.copy_(next(make().buffers()))
    assert not torch.allclose(layer(x), before)
    torch.testing.assert_close(layer(x), expected(layer, x))


@both_layers
def test_copies_carry_no_cache_and_the_cache_holds_no_layer(make):
    layer, other, x = make(), make(), torch.randn(3, 6)
    size = len(pickle.dumps(layer))
    out = layer(x).detach()
    assert len(pickle.dumps(layer)) == pytest.approx(size, abs=16)
    other(x)
    other.load_state_dict(layer.state_dict())
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), other):
        assert torch.equal(twin(x), out)
    torch.testing.assert_close(layer.to(torch.float64)(x.double()).float(), out)
    reference = weakref.ref(layer)
    del layer
    gc.collect(1)
    assert reference() is None


@pytest.mark.slow
@both_layers
def test_tracers_get_a_plain_form(make):
    layer, x = make(), torch.randn(7, 6)
    batch = ({0: torch.export.Dim("batch")},)
    for traced in (
        torch.export.export(layer, (torch.randn(3, 6),), dynamic_shapes=batch).module(),
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        torch.fx.symbolic_trace(layer),
    ):
        torch.testing.assert_close(traced(x), expected(layer, x))


@both_layers
def test_empty_batches_and_wrong_inputs(make):
    assert make()(torch.zeros(0, 4, 6)).shape == (0, 4, 5)
    with pytest.raises(ValueError, match=r"takes 6 features, but the input has shape \(4, 3\)"):
        make()(torch.zeros(4, 3))


@both_layers
@pytest.mark.parametrize("is_eager", [False, True])
def test_autocast(make, is_eager):
    layer, x = make(), torch.randn(3, 6).bfloat16()
    with torch.autocast("cpu"), using(Backend(is_eager)):
        out = layer(x)
    torch.testing.assert_close(out.float(), expected(layer, x.float()), atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("size", "density", "rows", "execution", "sparse"),
    [
        (512, 0.05, 256, "auto", True),
        (768, 0.05, 1, "auto", True),
        (512, 0.7, 256, "auto", False),
        (64, 0.05, 256, "auto", False),
        (512, 0.05, 256, "dense", False),
        (8, 0.9, 256, "sparse", True),
    ],
)
def test_the_choice_of_execution(size, density, rows, execution, sparse):
    layer = masked(size, size, density, execution)
    assert (layer.sparse_pattern(rows) is not None) == sparse
    # The dense product lets a NaN through a masked weight, so this shows which one ran.
    x = torch.zeros(rows, size)
    x[0, (~layer.weight_mask).nonzero()[0, 1]] = torch.nan
    assert layer(x)[0].isnan().all() != sparse


def test_the_choice_follows_the_mask_and_the_type():
    layer = masked(512, 512, 0.9, "auto")
    assert layer.sparse_pattern(256) is None
    layer.weight_mask.data.copy_(torch.eye(512))
    assert layer.sparse_pattern(256).edges == 512
    assert layer.sparse_pattern(256) is layer.sparse_pattern(256)
    assert layer.double().sparse_pattern(256) is None
    with pytest.raises(ValueError, match="execution must be one of"):
        set_execution(layer, "fast")


def test_values_keep_the_order_of_the_edge_list():
    layer = SparseLinear(3, 2, inputs=[2, 0, 1], outputs=[1, 0, 1], values=[5, 7, 11], bias=False)
    assert layer.values.tolist() == [5, 7, 11]
    assert layer(torch.eye(3)).T.tolist() == [[7, 0, 0], [0, 11, 5]]
    assert SparseLinear(3, 2, inputs=[], outputs=[])(torch.ones(3)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": [0, 3]}, "input 3, outside 0 to 2"),
        ({"outputs": [-1, 0]}, "output -1"),
        ({"inputs": [1, 1]}, "from input 1 to output 0 is listed twice"),
        ({"inputs": [0]}, "list of inputs should have shape"),
        ({"inputs": [0.5, 1]}, "list of integers"),
        ({"values": [1.0]}, "2 edges can't take values of shape"),
        ({"values": [1.0, torch.nan]}, "finite"),
    ],
)
def test_bad_edge_lists(change, message):
    with pytest.raises(ValueError, match=message):
        SparseLinear(3, 2, **{"inputs": [0, 1], "outputs": [0, 0]} | change)


@pytest.mark.slow
def test_a_whole_brain_trains_without_a_dense_matrix():
    size = 140_000  # dense, 78 GB
    places = torch.randint(size * size, (3_000_000,)).unique()
    inputs, outputs = places % size, places // size
    layer, x = SparseLinear(size, size, inputs=inputs, outputs=outputs), torch.randn(4, size)
    optimizer, out = torch.optim.Adam(layer.parameters()), layer(x)
    reference = torch.zeros(size).index_add(0, outputs, layer.values * x[3, inputs])
    torch.testing.assert_close(out[3], reference)
    out.square().sum().backward()
    optimizer.step()
    assert layer(x).norm() < out.norm()
    assert optimizer.state[layer.values]["exp_avg"].shape == places.shape


def test_a_step_between_forward_and_backward_is_allowed_as_when_dense():
    slopes = []
    for execution in ("dense", "sparse"):
        torch.manual_seed(0)
        layer = apply_masks(nn.Linear(6, 5), {"weight": torch.rand(5, 6) < 0.5})
        set_execution(layer, execution)
        x = torch.randn(4, 6, requires_grad=True)
        loss = layer(x).square().sum()
        with torch.no_grad():
            layer.weight.add_(1.0)
        slopes.append(torch.autograd.grad(loss, [x, layer.weight]))
    torch.testing.assert_close(*slopes)
