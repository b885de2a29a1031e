"""Rejax's side of `races.py`. It runs in an environment of its own, which needs no torch:

python -m venv ../rejax && ../rejax/bin/pip install rejax==0.1.3 gymnax==0.0.9
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from rejax import PPO


def contender(load: dict[str, Any], iterations: int, seed: int) -> tuple[Callable[[], Any], ...]:
    """A function that trains for a lap, as one compiled program, and one that scores the policy."""
    algorithm = PPO.create(
        env=load["env"],
        num_envs=load["envs"],
        num_steps=load["steps"],
        num_minibatches=load["envs"] * load["steps"] // load["minibatch"],
        num_epochs=load["epochs"],
        learning_rate=3e-4,
        max_grad_norm=0.5,
        ent_coef=0.0,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (load["width"],) * 2},
    )
    state = algorithm.init_state(jax.random.PRNGKey(seed))
    train = jax.jit(
        lambda state: jax.lax.fori_loop(
            0, iterations, lambda _, state: algorithm.train_iteration(state), state
        )
    )
    returns = jax.jit(lambda state: algorithm.eval_callback(algorithm, state, state.rng)[1])

    def lap() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state))

    return lap, lambda: float(returns(state).mean())


def main() -> None:
    latest = None
    for line in sys.stdin:
        request = json.loads(line)
        if line != latest:
            lap, score = contender(request["load"], request["iterations"], request["seed"])
        latest, started = line, time.perf_counter()
        lap()
        seconds = time.perf_counter() - started
        print(score() if request["score"] else seconds, flush=True)


if __name__ == "__main__":
    main()
