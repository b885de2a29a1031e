import dataclasses
import inspect
import math
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import Annotated, Literal, get_type_hints

import numpy as np
import pytest
from pydantic import Field
from torch import nn

from sparsefly.agents.checks import Count, Natural, NonNegative, Positive, Share, checked


@checked
def settings(
    epochs: Count = 1,
    delay: Natural = 0,
    *,
    gamma: Share = 0.9,
    clip: Positive | None = None,
    rate: NonNegative = 0.0,
    leak: Annotated[Share, Field(gt=0)] = 1.0,
    offset: float = 0.0,
    scope: Literal["erk", "uniform"] = "erk",
    hidden: Sequence[Count] = (),
    seeds: Iterable[Natural] = (),
    weights: Mapping[str, Share] | None = None,
    body: nn.Module | None = None,
    decay: Positive | Callable[[int], float] = 1.0,
):
    return locals()


@checked
@dataclasses.dataclass(frozen=True)
class Window:
    start: Share
    steps: Count = dataclasses.field(default=1, kw_only=True)


class Learner:
    @checked
    def __init__(self, epochs: Count = 4) -> None:
        self.epochs = epochs


@pytest.mark.parametrize(
    ("name", "values", "wanted"),
    [
        ("epochs", [0, 2.0, True, np.True_, "3", None], "a whole number of at least 1"),
        ("delay", [-1, np.int8(-1), False], "a whole number of at least 0"),
        ("gamma", [-0.1, 1.1, math.nan, True, "0.5"], "a number of at least 0 and at most 1"),
        ("clip", [0, math.inf, np.True_], "a number above 0, or None"),
        ("rate", [-1e-9, math.inf, np.float32("nan"), 10**400], "a number of at least 0"),
        ("leak", [0, 2], "a number above 0 and at most 1"),
        ("offset", ["1", True], "a number"),
        ("scope", ["ERK", None, ["erk"]], "one of erk, uniform"),
        ("hidden", [[8, 0], 8, "8"], "a list with each item a whole number of at least 1"),
    ],
)
def test_a_refusal_names_the_argument_the_range_and_the_value(name, values, wanted):
    for value in values:
        with pytest.raises(ValueError, match=name) as refusal:
            settings(**{name: value})
        assert str(refusal.value) == f"{name} must be {wanted}, not {value!r}"


def test_a_refusal_is_one_line():
    with pytest.raises(
        ValueError, match=r"^epochs must be .* not Sequential\( \(0\): Tanh\(\) \)$"
    ):
        settings(nn.Sequential(nn.Tanh()))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("epochs", [1, np.int64(3), np.uint8(3)]),
        ("gamma", [0, 1, np.float32(0.5), np.int64(1), Fraction(1, 2)]),
        ("clip", [None, 1e-30]),
        ("scope", ["uniform", np.str_("erk")]),
        ("hidden", [[8, np.int64(8)], (8,), range(1, 3), np.array([8, 8])]),
        ("weights", [{"a": 1}, MappingProxyType({"a": np.float32(1)})]),
        ("body", [nn.Tanh(), lambda x: x]),
        ("decay", [2, math.exp]),
    ],
)
def test_good_arguments_arrive_as_they_were_given(name, values):
    for value in values:
        assert settings(**{name: value})[name] is value


def test_an_iterator_is_not_used_up():
    given = settings(seeds=iter([1, 2]), hidden=(n for n in (3, 4)))
    assert (list(given["seeds"]), list(given["hidden"])) == ([1, 2], [3, 4])


def test_a_wrong_call_stays_a_type_error():
    for call in (lambda: settings(epoch=1), lambda: settings(1, 2, 3), Window):
        with pytest.raises(TypeError, match="argument"):
            call()


def test_classes_are_checked_and_keep_their_signatures():
    window = Window(0.5, steps=2)
    assert pickle.loads(pickle.dumps(window)) == window
    with pytest.raises(ValueError, match="steps must be"):
        dataclasses.replace(window, steps=0)
    with pytest.raises(ValueError, match="start must be"):
        Window(2)
    with pytest.raises(ValueError, match="epochs must be"):
        Learner(0)
    assert list(inspect.signature(Window).parameters) == ["start", "steps"]
    assert inspect.signature(Learner).parameters["epochs"].default == 4
    assert get_type_hints(Learner.__init__)["epochs"] is int
    assert get_type_hints(Window.__init__)["start"] is float
