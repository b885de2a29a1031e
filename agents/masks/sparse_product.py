"""A linear layer on a `Pattern`, differentiable in both modes and to any order."""

from typing import Any

import torch
from torch import Tensor

from .sparse_pattern import Pattern


def sparse_linear(pattern: Pattern, weights: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` on active weights. `weights` is the whole matrix, or one value for each edge."""
    if input.shape[-1:] != (pattern.in_features,):
        raise ValueError(
            f"the layer takes {pattern.in_features} features, "
            f"but the input has shape {tuple(input.shape)}"
        )
    x = input if input.ndim == 2 else input.reshape(-1, pattern.in_features)
    out = _product(pattern, weights.ndim == 2, weights, x, None, bias)
    return out if input.ndim == 2 else out.view(*input.shape[:-1], pattern.out_features)


def indexed_linear(outputs: Tensor, inputs: Tensor, size: int, values: Tensor, x: Tensor) -> Tensor:
    """x Wᵀ in operators that every tracer knows. It holds one number per row and edge."""
    terms = x.index_select(-1, inputs) * values
    return terms.new_zeros((*x.shape[:-1], size)).index_add(-1, outputs, terms)


def is_traced(input: Tensor) -> bool:
    """Whether a tracer is recording this call, and would not see what a kernel does."""
    return (
        torch.compiler.is_compiling()
        or type(input) not in (Tensor, torch.nn.Parameter)
        or torch.jit.is_tracing()
    )


class _Product(torch.autograd.Function):
    """A derivative of the number sum(grad ⊙ (x Wᵀ + bias)), by whichever of W, x and grad is None.

    These are the pattern's three products. The number is linear in each of the three, so the
    derivative of one product is another, and one function serves every order.
    """

    @staticmethod
    def forward(*args: Any) -> Tensor:
        pattern, dense, weights, x, grad, bias = args
        if weights is None:
            values = pattern.backward_values(grad, x)
            return pattern.scatter(values) if dense else values
        values = pattern.gather(weights) if dense else weights
        if x is None:
            return pattern.backward_input(values, grad)
        return pattern.forward(values, x, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layout, ctx.shape = inputs[:2], output.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[2:5])
        ctx.save_for_forward(*inputs[2:5])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        (cotangent,), needed = cotangents, ctx.needs_input_grad[2:]
        if cotangent is None:
            return (None,) * 6
        factors = [cotangent if factor is None else factor for factor in ctx.saved_tensors]
        grads = [
            _product(*ctx.layout, *_replaced(factors, i, None), None) if needed[i] else None
            for i in range(3)
        ]
        return None, None, *grads, cotangent.sum(0) if needed[3] else None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        terms = [
            _product(*ctx.layout, *_replaced(ctx.saved_tensors, i, tangent), None)
            for i, tangent in enumerate(tangents[2:5])
            if tangent is not None
        ]
        if tangents[5] is not None:
            terms.append(tangents[5].expand(ctx.shape).contiguous())
        return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        args = tuple(
            a if d is None else a.movedim(d, 0) for a, d in zip(args, in_dims, strict=True)
        )
        mapped = [i for i, dim in enumerate(in_dims) if dim is not None]
        if args[2] is not None and mapped in ([3], [4]):  # shared weights: just a larger batch
            batch = args[mapped[0]]
            out = _product(*_replaced(args, mapped[0], batch.flatten(0, 1)))
            return out.unflatten(0, batch.shape[:2]), 0
        slices = [
            _product(*(arg[n] if i in mapped else arg for i, arg in enumerate(args)))
            for n in range(info.batch_size)
        ]
        return torch.stack(slices), 0


def _product(*args: Any) -> Any:
    return _Product.apply(*args)


def _replaced(items: Any, index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]
