from sparsefly.envs import make_env

env = make_env("plume", num_envs=16, seed=0, wind="switch_many")
rollout = env.rollout(10, break_when_any_done=False)
assert rollout["observation"].shape == (16, 10, 9)

from sparsefly.envs import plot_flights, record_flights

trial = make_env("plume").for_evaluation(episodes=12)
flights = record_flights(trial)
print(sum(flight.success for flight in flights), "of 12 found the source")
plot_flights(trial.task, flights).savefig("flights.png")

import gymnasium

single = gymnasium.make("sparsefly/Hover-v0", delay=2)
batch = gymnasium.make_vec("sparsefly/Plume-v0", num_envs=64)
observations, info = batch.reset(seed=0)

from dataclasses import dataclass

import torch
from sparsefly.envs import FlyEnv, Start, Step, Task


@dataclass(frozen=True, kw_only=True)
class Landing(Task):
    """Walk along a line to the origin. The state is the position and the step count."""

    speed: float = 0.1

    action_size = 1
    observation_shape = (1,)
    step_seconds = 0.04

    def starts(self, uniform, count):
        position = 2 * uniform(count, 1) - 1
        return Start(torch.cat([position, torch.zeros_like(position)], 1), position)

    def step(self, state, action, noise):
        position, steps = state[:, 0] + self.speed * action[:, 0], state[:, 1] + 1
        landed = position.abs() < 0.05
        return Step(
            state=torch.stack([position, steps], 1),
            observation=position.unsqueeze(1),
            reward=-position.abs(),
            terminated=landed,
            truncated=(steps >= 50) & ~landed,
            success=landed.clone(),
        )

    def reference_controller(self):
        return lambda observation, is_init: -observation / self.speed

    def draw(self, axes, flights):
        for flight in flights:
            axes.plot(flight.states[:, 0])


landing = FlyEnv(Landing(), num_envs=8, seed=0)
assert all(flight.success for flight in record_flights(landing))
