import math

import numpy as np
import pytest
import torch

from sparsefly.envs import make_env
from sparsefly.envs.flights import record_flights
from sparsefly.envs.tasks.homing import model as homing
from sparsefly.envs.tasks.homing.reference import StoneCircuit


def success(env, controller=None):
    return np.mean([flight.success for flight in record_flights(env, controller)])


def test_steps_follow_the_published_recurrence():
    env = make_env("homing", seed=0, outbound_steps=12, home_radius=0)
    state = env.state
    heading, knots = state[0, homing.HEADING].item(), state[0, homing.KNOTS :].numpy()
    turn, velocity, position = 0.0, np.zeros(2), np.zeros(2)
    for t in range(30):
        action, noise = torch.rand(1, 1), torch.randn(1, 1)
        result = env.task.step_compiled(state, action, noise)
        turn = 0.4 * turn + 0.1 * noise.item() if t < 12 else 0.5 * action.item()
        thrust = np.interp(t, [0, 4, 8, 12], knots) if t < 12 else 0.1
        heading += turn
        velocity = 0.85 * (velocity + thrust * np.array([math.sin(heading), math.cos(heading)]))
        progress = np.linalg.norm(position) - np.linalg.norm(position := position + velocity)
        sides = heading + np.radians([45, -45])
        flows = velocity @ [np.sin(sides), np.cos(sides)]
        expected = [math.sin(heading), math.cos(heading), *flows, float(t >= 11)]
        assert result.observation[0].tolist() == pytest.approx(expected, abs=1e-4)
        assert result.reward.item() == pytest.approx(progress * (t >= 12), abs=1e-4)
        state = result.state


def test_forced_marks_exactly_the_ignored_actions():
    left, right = (make_env("homing", seed=0, outbound_steps=5) for _ in range(2))
    entries, _ = left.raw_reset(), right.raw_reset()
    for t in range(6):
        assert entries["forced"].item() == (t < 5)
        entries, _ = left.raw_step(-torch.ones(1, 1)), right.raw_step(torch.ones(1, 1))
        assert torch.equal(left.state, right.state) == (t < 5)


def test_training_may_shorten_trips_but_evaluation_does_not():
    env = make_env("homing", num_envs=500, seed=0, outbound_steps=20, min_outbound_fraction=0.5)
    assert env.state[:, homing.OUTBOUND].unique().tolist() == list(range(10, 21))
    assert env.for_evaluation().state[:, homing.OUTBOUND].unique().tolist() == [20]


def test_reference_figures_for_100_steps_out():
    env = make_env("homing", outbound_steps=100).for_evaluation()

    def knows_its_place(observation, is_init):
        x, y, heading = env.state[:, [homing.X, homing.Y, homing.HEADING]].T
        error = torch.atan2(-x, -y) - heading
        return 2 * torch.atan2(error.sin(), error.cos()).unsqueeze(1)

    flights = record_flights(env, lambda observation, is_init: torch.randn(256, 1) / 5)
    distances = [np.hypot(*flight.states[100, [homing.X, homing.Y]]) for flight in flights]
    assert np.median(distances) == pytest.approx(33, rel=0.1)
    assert np.mean([flight.success for flight in flights]) < 0.05
    assert max(len(flight.states) for flight in flights) == 1 + 100 + 150
    assert success(env, knows_its_place) == 1.0
    assert success(env) == pytest.approx(0.76, abs=0.08)
    assert success(env, StoneCircuit(0.5, gain=0.0025)) == pytest.approx(0.22, abs=0.08)
