"""How strongly a model's results depend on each of its weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .pruning import prunable

_PROBES = 32  # leaves an error of about 12% in each entry


def sensitivities(model: nn.Module, run: Callable[[], Tensor]) -> dict[Tensor, Tensor]:
    """For each weight w, √mean((∂yᵢ/∂w)²) over the entries of y = `run()`.

    If y holds log-probabilities of the model's own samples, that is the root of the Fisher
    matrix's diagonal, and zeroing w costs a KL of about ½ (w × sensitivity)² (LeCun et al. 1990).
    One backward pass with random signs on y estimates every square without bias.
    """
    weights = [target.weight for target in prunable(model)]
    frozen = [weight for weight in weights if not weight.requires_grad]
    squares = [torch.zeros_like(weight) for weight in weights]
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        with torch.enable_grad():
            y = run()
        for _ in range(_PROBES):
            signs = torch.randn_like(y).sign()
            slopes = torch.autograd.grad(
                y, weights, signs, retain_graph=True, materialize_grads=True
            )
            torch._foreach_addcmul_(squares, slopes, slopes, 1 / (_PROBES * y.numel()))
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
    return {weight: square.sqrt() for weight, square in zip(weights, squares, strict=True)}
