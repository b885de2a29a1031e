import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from sparsefly.agents.backends import Backend
from sparsefly.agents.masks.sparse_pattern import Pattern
from sparsefly.agents.seam import using

BACKENDS = {True: Backend(), False: Backend(is_eager=True)}


def problem(outputs, inputs, rows, density, shuffled=False):
    edges = (torch.rand(outputs, inputs) < density).nonzero()
    if shuffled:
        edges = edges[torch.randperm(len(edges))]
    pattern = Pattern(edges[:, 0], edges[:, 1], (outputs, inputs))
    return pattern, torch.randn(len(edges)), torch.randn(rows, inputs), torch.randn(rows, outputs)


def products(pattern, values, x, grad):
    bias = torch.arange(pattern.out_features).to(x) / 64
    return [
        pattern.forward(values, x, bias),
        pattern.backward_input(values, grad),
        pattern.backward_values(grad, x),
        *pattern.backward(values, grad, x),
    ]


def dense_products(pattern, values, x, grad):
    x, grad, places = x.double(), grad.double(), (pattern.outputs, pattern.inputs)
    weight = x.new_zeros(pattern.shape).index_put(places, values.double())
    gradients = [grad @ weight, (grad.T @ x)[places]]
    return [x @ weight.T + torch.arange(len(weight)) / 64, *gradients, *gradients, grad.sum(0)]


LAYOUTS = [lambda m: m, lambda m: m.T.contiguous().T, lambda m: m.repeat(1, 2)[:, : m.shape[1]]]


@pytest.mark.parametrize("compiled", [True, False])
@given(
    outputs=st.integers(1, 150),
    inputs=st.integers(1, 150),
    rows=st.sampled_from([0, 1, 2, 3, 8, 16, 17, 32, 33, 64, 65, 200]),
    density=st.sampled_from([0.3, 0.02, 1.0, 0.0]),
    shuffled=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
)
@example(outputs=267, inputs=301, rows=139, density=0.1, shuffled=True, layout=LAYOUTS[0])
@example(outputs=301, inputs=267, rows=139, density=0.1, shuffled=False, layout=LAYOUTS[1])
@example(outputs=140, inputs=9, rows=19, density=0.2, shuffled=False, layout=LAYOUTS[0])
@example(outputs=300, inputs=9, rows=2, density=0.1, shuffled=True, layout=LAYOUTS[0])
def test_products_equal_dense_ones(compiled, outputs, inputs, rows, density, shuffled, layout):
    pattern, values, x, grad = problem(outputs, inputs, rows, density, shuffled)
    with using(BACKENDS[compiled]):
        results = products(pattern, values.requires_grad_(), layout(x), layout(grad))
    assert BACKENDS[compiled].name(x.device) == ("numba" if compiled else "eager")
    for result, expected in zip(results, dense_products(pattern, values, x, grad), strict=True):
        assert result.is_contiguous()
        assert not result.requires_grad
        torch.testing.assert_close(result, expected.float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float64, 1e-12),
        ("cpu", torch.bfloat16, 1e-2),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.cuda),
    ],
)
def test_other_types_and_devices(device, dtype, tolerance):
    pattern, *operands = problem(40, 30, 20, 0.2, shuffled=True)
    operands = [operand.to(dtype) for operand in operands]
    moved = Pattern(pattern.outputs.to(device), pattern.inputs.to(device), pattern.shape)
    results = products(moved, *(operand.to(device) for operand in operands))
    for result, expected in zip(results, dense_products(pattern, *operands), strict=True):
        torch.testing.assert_close(result.cpu(), expected.to(dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gather_and_scatter_follow_the_mask(dtype):
    mask, weight = torch.rand(9, 7) < 0.4, torch.randn(7, 9, dtype=dtype).T
    pattern = Pattern.from_mask(mask)
    assert torch.equal(pattern.gather(weight), weight[mask])
    assert torch.equal(pattern.scatter(weight[mask]), weight * mask)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 20, 64, 333])
def test_results_do_not_depend_on_the_thread_count(rows):
    case, before = problem(700, 500, rows, 0.3), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(products(*case))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_nan_reaches_exactly_the_connected_outputs(rows):
    mask, x = torch.rand(20, 10) < 0.5, torch.randn(rows, 10)
    x[-1, 3] = torch.nan
    out = Pattern.from_mask(mask).forward(torch.randn(int(mask.sum())), x)
    assert torch.equal(out[-1].isnan(), mask[:, 3])
    assert out[:-1].isfinite().all()


def test_operands_that_do_not_fit_never_reach_a_kernel():
    pattern, values, x, grad = problem(6, 5, 4, 0.5)
    for call, message in [
        (lambda: pattern.forward(values[1:], x), "the values should have shape"),
        (lambda: pattern.forward(values, grad), r"the input should have shape \(4, 5\)"),
        (lambda: pattern.forward(values, x.double()), "should be torch.float32"),
        (lambda: pattern.forward(values, x, torch.zeros(5)), "the bias"),
        (lambda: pattern.backward_input(values, x), "the gradient"),
        (lambda: pattern.backward_values(grad[1:], x), "the gradient"),
        (lambda: pattern.backward(values, grad[1:], x), "the gradient"),
        (lambda: pattern.gather(torch.zeros(5, 6)), "the weight"),
        (lambda: pattern.scatter(values[1:]), "the values"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
