"""CartPole with its two velocities hidden, so that balancing needs a memory.

Importing this registers it, so its Gymnasium id is `hidden_velocities:CartPoleNoVelocity-v0`.
"""

import gymnasium as gym


def _make() -> gym.Env:
    env = gym.make("CartPole-v1")
    space = env.observation_space
    positions = gym.spaces.Box(space.low[::2], space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda seen: seen[::2], positions)


gym.register("CartPoleNoVelocity-v0", _make)
