import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsefly.envs import make_env
from sparsefly.envs.flights import record_flights
from sparsefly.envs.tasks.fixation import model as fixation


@given(st.floats(-180, 180), st.floats(15, 30))
def test_luminance_is_the_bar_seen_through_a_gaussian(bearing, width):
    across_bar = bearing + width * ((np.arange(500) + 0.5) / 500 - 0.5)
    offset = (across_bar - 4.5 * (np.arange(80)[:, None] - 39.5) + 180) % 360 - 180
    acceptance = 0.5 ** ((offset / 2.5) ** 2) / (2.5 * math.sqrt(math.pi / math.log(2)))
    light = fixation.luminance(*torch.tensor([[bearing], [width]]).deg2rad())
    assert light[0].numpy() == pytest.approx(1 - width * acceptance.mean(1), abs=1e-4)


def test_turning_moves_the_bar_and_the_eye_sees_it_two_steps_later():
    env = make_env("fixation", seed=0, drift_degrees=0)
    frames = [env.raw_reset()["observation"][0]]
    bearing = env.state[0, fixation.BEARING].item()
    for t in range(1, 5):
        entries = env.raw_step(torch.tensor([[0.9]]))  # 9° a step, which is two ommatidia
        frames.append(entries["observation"][0])
        expected = math.cos(bearing - math.radians(9 * t))
        assert entries["reward"].item() == pytest.approx(expected, abs=1e-5)
        assert torch.allclose(frames[t][0], frames[0][0].roll(-2 * max(t - 2, 0)), atol=1e-4)
        assert torch.allclose(frames[t][1], frames[t][0] - frames[t - 1][0], atol=1e-4)


def test_drift_keeps_its_spread_and_forgets_in_half_a_second():
    env = make_env("fixation", num_envs=2000, seed=0)
    before = env.state[:, fixation.DRIFT]
    for _ in range(25):
        env.raw_step(torch.zeros(2000, 1))
    drifts = torch.stack([before, env.state[:, fixation.DRIFT]]).rad2deg()
    assert drifts.std(1).tolist() == pytest.approx([90, 90], rel=0.05)
    assert drifts.corrcoef()[0, 1].item() == pytest.approx(1 / math.e, abs=0.06)


def test_the_reference_controller_holds_the_bar_and_a_still_fly_does_not():
    env = make_env("fixation").for_evaluation()
    for controller, cosine, success in ((None, 0.95, 1.0), (lambda *_: torch.zeros(256, 1), 0, 0)):
        flights = record_flights(env, controller)
        bearings = np.stack([flight.states[1:, fixation.BEARING] for flight in flights])
        assert bearings.shape == (256, 150)
        assert np.cos(bearings).mean() == pytest.approx(cosine, abs=0.05)
        assert np.mean([flight.success for flight in flights]) == pytest.approx(success, abs=0.06)
