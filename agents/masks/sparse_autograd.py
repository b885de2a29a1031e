"""A linear layer on a `Pattern`, differentiable in both modes and to any order."""

from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from .sparse_pattern import Pattern


def sparse_linear(pattern: Pattern, weights: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` on active weights. `weights` is the whole matrix, or one value for each edge."""
    if input.shape[-1:] != (pattern.in_features,):
        raise ValueError(
            f"the layer takes {pattern.in_features} features, "
            f"but the input has shape {tuple(input.shape)}"
        )
    x = input if input.ndim == 2 else input.reshape(-1, pattern.in_features)
    out = _run(_Product, pattern, edge_values(pattern, weights), x, None, bias)
    return out if input.ndim == 2 else out.view(*input.shape[:-1], pattern.out_features)


def edge_values(pattern: Pattern, weights: Tensor) -> Tensor:
    return _run(_Move, pattern, weights) if weights.ndim == 2 else weights


def indexed_linear(
    outputs: Tensor,
    inputs: Tensor,
    size: int,
    values: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """x Wᵀ + bias in operators that every tracer knows. It holds one number per row and edge."""
    terms = x.index_select(-1, inputs) * values
    shape = x.shape[:-1] + (size,)  # noqa: RUF005 (torch.fx can't unpack a shape)
    out = terms.new_zeros(shape).index_add(-1, outputs, terms)
    return out if bias is None else out + bias


def is_traced(input: Tensor) -> bool:
    """Whether a tracer is recording this call, and would not see what a kernel does."""
    return (
        torch.compiler.is_compiling()
        or type(input) not in (Tensor, torch.nn.Parameter)
        or torch.jit.is_tracing()
    )


def is_unwrapped(tensor: Tensor) -> bool:
    """False for the stand-ins that `torch.func` passes, which have no memory of their own."""
    return torch.func.debug_unwrap(tensor) is tensor


class _Move(torch.autograd.Function):
    """Gathers a matrix, or scatters a vector. Each is linear, and the other's transpose."""

    @staticmethod
    def forward(*args: Any) -> Tensor:
        pattern, source = args
        return pattern.gather(source) if source.ndim == 2 else pattern.scatter(source)

    @staticmethod
    def indexed(pattern: Pattern, source: Tensor) -> Tensor:
        places = pattern.outputs * pattern.in_features + pattern.inputs
        if source.ndim == 2:
            return source.reshape(-1).index_select(0, places)
        zeros = source.new_zeros(pattern.out_features * pattern.in_features)
        return zeros.index_add(0, places, source).view(pattern.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern = inputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[None, Tensor]:
        return None, _run(_Move, ctx.pattern, cotangents[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _run(_Move, ctx.pattern, tangents[1])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        return _one_by_one(_Move, info.batch_size, in_dims, args), 0


class _Product(torch.autograd.Function):
    """A derivative of the number sum(grad ⊙ (x Wᵀ + bias)), by whichever of W, x and grad is None.

    These are the pattern's three products. The number is linear in each of the three, so the
    derivative of one product is another, and one function serves every order.
    """

    @staticmethod
    def forward(*args: Any) -> Tensor:
        pattern, values, x, grad, bias = args
        if values is None:
            return pattern.backward_values(grad, x)
        if x is None:
            return pattern.backward_input(values, grad)
        return pattern.forward(values, x, bias)

    @staticmethod
    def indexed(pattern: Pattern, values: Any, x: Any, grad: Any, bias: Any) -> Tensor:
        outputs, inputs = pattern.outputs, pattern.inputs
        if values is None:
            return (grad.index_select(1, outputs) * x.index_select(1, inputs)).sum(0)
        if x is None:
            return indexed_linear(inputs, outputs, pattern.in_features, values, grad)
        return indexed_linear(outputs, inputs, pattern.out_features, values, x, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern, ctx.shape = inputs[0], output.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:4])
        ctx.save_for_forward(*inputs[1:4])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        (cotangent,), needed = cotangents, ctx.needs_input_grad[1:]
        if cotangent is None:
            return (None,) * 5
        factors = [cotangent if factor is None else factor for factor in ctx.saved_tensors]
        if needed[0] and needed[1] and is_last_order(*factors):
            values, x, grad = factors
            d_x, d_values, d_bias = ctx.pattern.backward(values, grad, x)
            return None, d_values, d_x, None, d_bias if needed[3] else None
        grads = [
            _run(_Product, ctx.pattern, *_replaced(factors, i, None), None) if needed[i] else None
            for i in range(3)
        ]
        return None, *grads, cotangent.sum(0) if needed[3] else None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        terms = [
            _run(_Product, ctx.pattern, *_replaced(ctx.saved_tensors, i, tangent), None)
            for i, tangent in enumerate(tangents[1:4])
            if tangent is not None
        ]
        if tangents[4] is not None:
            terms.append(tangents[4].expand(ctx.shape).contiguous())
        return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        mapped = [i for i, dim in enumerate(in_dims) if dim is not None]
        if args[1] is None or mapped not in ([2], [3]):
            return _one_by_one(_Product, info.batch_size, in_dims, args), 0
        # With shared weights, it is only a larger batch.
        batch = args[mapped[0]].movedim(in_dims[mapped[0]], 0)
        out = _run(_Product, *_replaced(args, mapped[0], batch.flatten(0, 1)))
        return out.unflatten(0, batch.shape[:2]), 0


def is_plain(tensor: Tensor) -> bool:
    """Whether it has no tangent, and no transform is under way."""
    return (
        not (torch._C._are_functorch_transforms_active() or is_legacy_batchedtensor(tensor))
        and is_unwrapped(tensor)
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def is_last_order(*tensors: Tensor) -> bool:
    """Whether a backward pass on these will not itself be differentiated or mapped."""
    return not torch.is_grad_enabled() and all(map(is_plain, tensors))


def _run(function: Any, *args: Any) -> Tensor:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not all(map(is_plain, tensors)):
        # `is_grads_batched` uses an older vmap, which takes no rule from a Function.
        is_legacy = any(map(is_legacy_batchedtensor, tensors))
        return function.indexed(*args) if is_legacy else function.apply(*args)
    # `Function.apply` inspects the signature at each call, which takes longer than a small product.
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return super(torch.autograd.Function, function).apply(*args)  # pyright: ignore[reportAttributeAccessIssue]
    return function.forward(*args)


def _one_by_one(function: Any, count: int, in_dims: Any, args: tuple[Any, ...]) -> Tensor:
    pairs = list(zip(args, in_dims, strict=True))
    slices = [[arg if d is None else arg.select(d, n) for arg, d in pairs] for n in range(count)]
    return torch.stack([_run(function, *operands) for operands in slices])


def _replaced(items: Any, index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]
