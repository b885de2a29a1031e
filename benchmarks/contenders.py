"""One workload as sparsefly, Stable-Baselines3 and a stock TorchRL loop each train it.

Each function builds everything and returns a function that runs one iteration, while a `Clock` adds
up the time spent in the env and in collecting. All three have the same networks, batch, number of
gradient steps and hyperparameters.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from workloads import Workload

from sparsefly.agents import PPO, TRPO, make_actor, make_critic
from sparsefly.envs import make_env
from sparsefly.training import Trainer

Iteration = Callable[[], object]
_RATE = 3e-4


class Clock(Counter[str]):
    def watch(self, name: str, owner: Any, *methods: str) -> None:
        for method in methods:
            setattr(owner, method, self.timed(name, getattr(owner, method)))

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            self[name] += time.perf_counter() - started  # pyright: ignore
            return result

        return call


def _watched_env(load: Workload, clock: Clock) -> Any:
    env: Any = make_env(load.env, num_envs=load.envs, seed=0)
    if hasattr(env, "task"):
        clock.watch("env", env._episodes, "advance", "restart")
    else:
        clock.watch("env", env._copies, "step", "reset")
    return env


def env_alone(load: Workload, clock: Clock) -> Iteration:
    """Random actions, and no learning."""
    env = _watched_env(load, clock)
    actions = env.action_spec.rand([load.steps]).unbind()
    env.raw_reset()

    def iteration() -> None:
        for action in actions:
            after = env.raw_step(action)
            if (done := after["terminated"] | after["truncated"]).any():
                env.raw_reset(done)

    return iteration


def trainer_for(load: Workload, env: Any = None, seed: int = 0, **settings: Any) -> Trainer:
    env = make_env(load.env, num_envs=load.envs, seed=seed) if env is None else env
    memory = "lstm" if load.algorithm.startswith("lstm") else None
    hidden = (load.width,) * (3 if memory else 2)
    options: Any = {"hidden": hidden, "memory": memory, "sparsity": load.sparsity}
    pair = make_actor(env, **options), make_critic(env, **options)
    if load.algorithm.endswith("trpo"):
        agent = TRPO(*pair, cg_steps=15, critic_epochs=load.epochs, minibatch_size=load.minibatch)
    else:
        agent = PPO(*pair, epochs=load.epochs, minibatch_size=load.minibatch, learning_rate=_RATE)
    return Trainer(agent, env, frames_per_batch=load.envs * load.steps, **settings)


@torch.no_grad()
@set_exploration_type(ExplorationType.RANDOM)
def sampled_return(actor: Any, load: Workload) -> float:
    """The mean of 128 episodes, with actions drawn as in training."""
    env = make_env(load.env, num_envs=128, seed=1000)
    steps = env.rollout(500, actor, break_when_any_done=False)["next"]
    is_first = steps["done"].cumsum(1) - steps["done"].long() == 0
    return float((steps["reward"] * is_first).sum(1).mean())


def sparsefly(load: Workload, clock: Clock) -> Iteration:
    """A compiled rollout counts as the policy's time."""
    trainer = trainer_for(load, _watched_env(load, clock))
    clock.watch("collect", trainer, "_collect")
    return trainer.iterate(1e12).__next__


def stable_baselines(load: Workload, clock: Clock, vectorisation: str) -> Iteration:
    """`vectorisation` is "dummy" or "subprocess", its own two, or "batched", which is ours."""
    import sb3_contrib
    import stable_baselines3
    from peer_env import BatchedVecEnv
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    if vectorisation == "batched":
        env = BatchedVecEnv(load.env, load.envs, seed=0)
    elif vectorisation == "subprocess":
        options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        env = make_vec_env(load.env, load.envs, seed=0, **options)
    else:
        env = make_vec_env(load.env, load.envs, seed=0)
    clock.watch("env", env, "step")
    shared: Any = {"n_steps": load.steps, "batch_size": load.minibatch, "device": "cpu"}
    if load.algorithm == "trpo":
        model = sb3_contrib.TRPO("MlpPolicy", env, n_critic_updates=load.epochs, **shared)
    elif load.algorithm == "lstm_ppo":
        shared |= {"n_epochs": load.epochs, "policy_kwargs": {"lstm_hidden_size": load.width}}
        model = sb3_contrib.RecurrentPPO("MlpLstmPolicy", env, **shared)
    else:
        model = stable_baselines3.PPO("MlpPolicy", env, n_epochs=load.epochs, **shared)
    clock.watch("collect", model, "collect_rollouts")
    return lambda: model.learn(load.envs * load.steps, reset_num_timesteps=False)


def stock_torchrl(load: Workload, clock: Clock) -> Iteration:
    """`Collector`, `GAE` and `ClipPPOLoss` on our env, for feed-forward PPO."""
    env = _watched_env(load, clock)
    inputs, actions = env.observation_spec["observation"].shape[-1], env.action_spec

    def body(outputs: int) -> nn.Module:
        return MLP(inputs, outputs, num_cells=[load.width] * 2, activation_class=nn.Tanh)

    if actions.dtype.is_floating_point:
        size, keys, family = actions.shape[-1], ["loc", "scale"], IndependentNormal
        network = nn.Sequential(body(size), AddStateIndependentNormalScale(size))
    else:
        network, keys, family = body(actions.n), ["logits"], torch.distributions.Categorical
    module = TensorDictModule(network, ["observation"], keys)
    actor = ProbabilisticActor(module, keys, distribution_class=family, return_log_prob=True)
    critic = ValueOperator(body(1), ["observation"])
    estimate = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, critic_coeff=0.5, functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), _RATE, fused=True)
    batches = iter(Collector(env, actor, frames_per_batch=load.envs * load.steps, total_frames=-1))
    collect = clock.timed("collect", batches.__next__)

    def iteration() -> None:
        with torch.no_grad():
            batch = estimate(collect()).reshape(-1)
        for _ in range(load.epochs):
            for rows in torch.randperm(len(batch)).split(load.minibatch):
                terms = loss(batch[rows])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()

    return iteration
