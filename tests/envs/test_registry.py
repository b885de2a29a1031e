"""Users' tasks: their names and their settings."""

import pickle
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Literal, get_type_hints

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import load_env_creator
from pydantic import Field

from sparsefly.envs import make_env, register_task
from sparsefly.envs.gym.tasks import GymTask
from sparsefly.envs.registry import TASKS
from sparsefly.envs.tasks import Fixation, Homing, Hover, Plume


@dataclass(frozen=True, kw_only=True)
class Calm(Hover):
    pulses: int = 0
    mood: Literal["easy", "wary"] = "easy"
    gusts: bool = False
    gain: "Annotated[float, Field(gt=0)]" = 1.0
    bias: float = 0.0
    note: Annotated[np.ndarray | None, "free"] = None

    def __post_init__(self):
        super().__post_init__()
        self.require("bias", -2)


@pytest.fixture
def _registered():
    register_task("calm_air", Calm)
    yield
    del TASKS["calm_air"], gymnasium.registry["sparsefly/CalmAir-v0"]


@pytest.mark.usefixtures("_registered")
def test_a_registered_task_is_made_by_name_and_by_gymnasium():
    env = make_env("calm_air", seed=3, mood="wary")
    assert env.task == Calm(mood="wary")
    first = env.raw_reset()["observation"].numpy()
    single = gymnasium.make("sparsefly/CalmAir-v0", mood="wary")
    assert np.array_equal(single.reset(seed=3)[0], first[0])
    assert np.array_equal(gymnasium.make_vec("sparsefly/CalmAir-v0", 1).reset(seed=3)[0], first)
    with pytest.raises(ValueError, match=r"unknown env 'calm'.*calm_air"):
        make_env("calm")


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("plume", Calm, "'plume' is built in"),
        ("gym", Calm, "'gym' is built in"),
        ("CartPole-v1", Calm, "lower case"),
        (None, Calm, "lower case"),
        ("calm", Calm(), "subclass of Task"),
    ],
)
def test_a_bad_registration_changes_nothing(name, kind, message):
    before = dict(TASKS), set(gymnasium.registry)
    with pytest.raises(ValueError, match=message):
        register_task(name, kind)
    assert (TASKS, set(gymnasium.registry)) == before


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (Plume, {"max_speed": 11}, "max_speed should be less than or equal to 10, not 11"),
        (Plume, {"max_speed": True}, "max_speed should be a valid number, not True"),
        (Plume, {"plume_seed": "3"}, "plume_seed should be a valid integer, not '3'"),
        (Homing, {"home_radius": np.inf}, "home_radius should be a finite number, not inf"),
        (Calm, {"pulses": 101}, "pulses should be less than or equal to 100, not 101"),
        (Calm, {"mood": "cross"}, "mood should be 'easy' or 'wary', not 'cross'"),
        (Calm, {"gusts": 1}, "gusts should be a valid boolean, not 1"),
        (Calm, {"gain": 0}, "gain should be greater than 0, not 0"),
        (Calm, {"bias": -3}, "bias should be greater than or equal to -2, not -3"),
    ],
)
def test_a_bad_setting_gets_one_line(kind, settings, message):
    with pytest.raises(ValueError, match=next(iter(settings))) as caught:
        kind(**settings)
    assert (caught.type, str(caught.value)) == (ValueError, message)


def test_numpy_scalars_and_other_real_numbers_are_settings_too():
    task = Plume(max_speed=np.float32(1.5), plume_seed=np.int64(0), wind=np.str_("sparse"))
    assert task == Plume(max_speed=1.5, wind="sparse")
    assert Fixation(min_bar_degrees=np.int8(3), max_bar_degrees=Fraction(7, 2)).min_bar_degrees == 3
    assert Calm(note=np.ones(2)).note.sum() == 2


def test_the_command_line_sees_plain_types():
    hints = get_type_hints(Hover.__init__)
    assert (hints["delay"], hints["start_spin"]) == (int, float)


def test_the_releases_module_names_still_lead_to_their_classes():
    assert load_env_creator("sparsefly.envs.gym_tasks:GymTask") is GymTask
    assert pickle.loads(b"csparsefly.envs.homing\nHoming\n.") is Homing
