"""Refuses settings and inputs that are out of range, by name."""

import math
from numbers import Integral, Real


def check_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, above: bool = False
) -> None:
    """`value` must be finite and in [low, high], or with `above` in (low, high]."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (low < number if above else low <= number) and number <= high:
            return
    wanted = f"above {low:g}" if above else f"of at least {low:g}"
    limit = "" if high == math.inf else f" and at most {high:g}"
    raise ValueError(f"{name} must be a number {wanted}{limit}, not {value!r}")


def check_count(name: str, value: object, low: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise ValueError(f"{name} must be a whole number of at least {low}, not {value!r}")


def check_observations(found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Of one observation's shape. The kernels check no bounds."""
    if found != wanted:
        raise ValueError(
            f"the network takes observations of shape {wanted}, not {tuple(found)}: "
            "build it for this env"
        )
