"""A model's parts, for what is asked at every iteration. Torch's own walks also build each name."""

from torch import nn


def modules_of(*models: nn.Module) -> list[nn.Module]:
    """Each once, breadth first."""
    found, seen = list(dict.fromkeys(models)), {*models}
    for module in found:  # it grows
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def parameter_set(*models: nn.Module) -> set[nn.Parameter]:
    return {p for m in modules_of(*models) for p in m._parameters.values() if p is not None}
