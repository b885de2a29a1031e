import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sparsefly.envs import make_env
from sparsefly.envs.flights import record_flights
from sparsefly.envs.tasks.hover import model as m

BEAT = 1 / 218
NO_NOISE = torch.zeros(1, 0)


def test_damping_and_open_loop_modes_match_the_derivation():
    assert -m.ACCELERATION[0, 0] == pytest.approx(7.5, rel=0.01)
    assert -m.ACCELERATION[4, 4] == pytest.approx(11.5, rel=0.01)
    linear = np.zeros((8, 8))  # velocity, angular velocity, roll, pitch
    linear[:6, :6] = m.ACCELERATION[:, :6]
    linear[0, 7], linear[1, 6], linear[6, 3], linear[7, 4] = 9.81, -9.81, 1.0, 1.0
    modes = [-346.7, -73.9, -41.8, -6.96, 0.11 - 18.1j, 0.11 + 18.1j, 11.4 - 30j, 11.4 + 30j]
    assert np.sort_complex(np.linalg.eigvals(linear)) == pytest.approx(modes, abs=0.3)


@given(st.integers(0, 10_000))
def test_a_beat_follows_the_rigid_body_equations(seed):
    random = np.random.default_rng(seed)
    position, velocity, spin = random.normal(0, [[0.01], [0.1], [10]], (3, 3))
    rotation, action = Rotation.from_rotvec(random.normal(0, 0.4, 3)), random.uniform(-1, 1, 4)
    state = np.r_[position, velocity, spin, rotation.as_matrix().ravel(), 0]
    task = make_env("hover", delay=0, pulses=0).task
    result = task.step_compiled(*(torch.tensor(x[None]).float() for x in (state, action)), NO_NOISE)

    mass, inertia = 0.983e-6, 1e-13 * np.array([[3.06, 0, -1.91], [0, 5.06, 0], [-1.91, 0, 3.06]])
    u1, u2, u3, u4 = math.radians(15) * action
    for _ in range(2):
        (vx, vy, vz), (p, q, _) = rotation.inv().apply(velocity), spin
        force = np.array([-7.381 * vx - 2.214e-3 * q, -3.258 * vy + 0.977e-3 * p, -6.844 * vz])
        force = 1e-6 * force + [0, 0, mass * 9.81 + 19.47e-6 * u1]
        torque = 1e-9 * np.array([0.977 * vy + 36.48 * u2, -2.214 * vx - 16.09 * u3, 36.68 * u4])
        torque -= 1e-12 * np.array([28.1, 5.84, 49.8]) * spin + np.cross(spin, inertia @ spin)
        velocity = velocity + BEAT / 2 * (rotation.apply(force) / mass - [0, 0, 9.81])
        spin = spin + BEAT / 2 * np.linalg.solve(inertia, torque)
        position = position + BEAT / 2 * velocity
        rotation = rotation * Rotation.from_rotvec(BEAT / 2 * spin)
    yaw, to_body = rotation.as_euler("ZYX")[0], rotation.inv().apply
    senses = to_body([0, 0, -1]), np.sin(yaw), np.cos(yaw), spin / 10
    expected = np.r_[*senses, to_body(velocity) / 0.1, to_body(position) / 0.01]
    assert result.observation[0].numpy() == pytest.approx(expected, abs=4e-3)


def test_the_flys_own_controller_recovers_from_a_pitch_pulse_as_measured():
    env = make_env("hover", seed=0, start_spin=0, pulses=1, max_control_degrees=90)
    state, observation = env.state.clone(), env.raw_reset()["observation"]
    state[0, m.PULSES : m.PULSES + 4] = torch.tensor([0.0, 0.0, 7000.0, 0.0])
    pitch = []
    for _ in range(20):
        command = 0.44 * observation[0, 0].asin() + 0.0057 * 10 * observation[0, 6]
        action = torch.tensor([[1.0, 0.0, 1.0, 0.0]]) * command / math.pi
        state, observation, *_ = env.task.step_compiled(state, action, NO_NOISE)
        pitch.append(math.degrees(math.asin(-state[0, m.ROTATION + 6])))
    peak = int(np.argmax(pitch))
    recovered = 1 + peak + np.argmax(np.array(pitch[peak:]) < 0.1 * pitch[peak])
    assert pitch[peak] == pytest.approx(28, abs=3)
    assert 1000 * BEAT * recovered == pytest.approx(29, abs=8)


def test_senses_arrive_late_by_the_delay():
    prompt, late = (make_env("hover", num_envs=3, seed=0, delay=delay) for delay in (0, 3))
    actions = 0.1 * torch.randn(8, 3, 4)
    seen = [[env.raw_step(action)["observation"] for action in actions] for env in (prompt, late)]
    assert torch.equal(torch.stack(seen[0][:-3]), torch.stack(seen[1][3:]))


@pytest.mark.parametrize(
    ("delay", "pulses", "low", "high"),
    [(0, 0, 1, 1), (1, 0, 1, 1), (2, 0, 1, 1), (3, 0, 0, 0.15), (4, 0, 0, 0), (1, 2, 0.99, 1)],
)
def test_the_reference_controller_survives_only_short_delays(delay, pulses, low, high):
    flights = record_flights(make_env("hover", delay=delay, pulses=pulses).for_evaluation(128))
    assert low <= np.mean([flight.success for flight in flights]) <= high


def test_a_fly_that_does_nothing_falls():
    env = make_env("hover", pulses=0).for_evaluation()
    flights = record_flights(env, lambda observation, is_init: torch.zeros(256, 4))
    assert np.mean([flight.success for flight in flights]) < 0.08
    assert BEAT * np.median([len(f.states) - 1 for f in flights]) == pytest.approx(0.225, rel=0.2)


def test_perfect_hover_earns_one_a_step_and_ends_as_a_time_limit():
    env = make_env("hover", pulses=0, start_spin=0)
    steps = [env.raw_step(torch.zeros(1, 4)) for _ in range(109)]
    assert sum(step["reward"].item() for step in steps) == pytest.approx(109)
    assert [step["truncated"].item() for step in steps] == [False] * 108 + [True]
    assert (steps[-1]["success"].item(), steps[-1]["terminated"].item()) == (True, False)
