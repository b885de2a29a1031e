"""Films one episode as a GIF."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from PIL import Image

from ...envs.drawing import render_frame
from ...envs.task import Flight, Task
from ..evaluation import Evaluation

_MOST_FRAMES = 50  # of a flight, as each takes a plot
_LONGEST_GYM_FILM = 500  # steps
_SHORTEST_FRAME, _LAST_FRAME = 0.04, 1.5  # seconds


def film_median_flight(task: Task, result: Evaluation, path: Path) -> None:
    flight = result.flights[np.argsort(result.returns, kind="stable")[len(result.returns) // 2]]
    count = len(flight.states)
    stride = -(-count // _MOST_FRAMES)
    so_far = [Flight(flight.states[:end], False) for end in range(1, count, stride)]
    frames = [render_frame(task, part) for part in (*so_far, flight)]
    _write_gif(frames, stride * task.step_seconds, path)


def film_gym(actor: Any, config: dict[str, Any], seed: int, path: Path) -> None:
    """The start of an episode, as the task in the env's `config` itself draws it."""
    id, settings = config["id"], config.get("kwargs", {}) | {"render_mode": "rgb_array"}
    try:
        with closing(gym.make(id, **settings)) as env:
            frames, seconds = _gym_frames(actor, env, seed), 1 / env.metadata.get("render_fps", 25)
    except (gym.error.Error, NotImplementedError, TypeError) as error:
        raise ValueError(f"Gymnasium can't draw {id}: {str(error) or 'no render'}") from None
    _write_gif(frames, seconds, path)


def _gym_frames(actor: Any, env: gym.Env, seed: int) -> list[Any]:
    act, state = actor.stepper(deterministic=True), actor.initial_state(1)
    shape, like, space = actor.network.observation_shape, next(actor.parameters()), env.action_space
    observation, frames = env.reset(seed=seed)[0], [env.render()]
    if not isinstance(frames[0], np.ndarray):
        raise TypeError("its render gives no picture")
    for _ in range(_LONGEST_GYM_FILM):
        flat = torch.tensor(spaces.flatten(env.observation_space, observation))
        chosen, _, state = act(flat.to(like).reshape(1, *shape), state)
        action = chosen[0].cpu().numpy()
        if isinstance(space, spaces.Box):
            action = action.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)
        elif isinstance(space, spaces.Discrete):
            action = int(action) + space.start
        observation, _, terminated, truncated, _ = env.step(action)
        frames.append(env.render())
        if terminated or truncated:
            break
    return frames


def _write_gif(frames: list[np.ndarray], seconds: float, path: Path) -> None:
    first, *rest = map(Image.fromarray, frames)
    durations = [1000 * max(seconds, _SHORTEST_FRAME)] * len(rest) + [1000 * _LAST_FRAME]
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
