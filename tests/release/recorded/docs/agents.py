from sparsefly.agents import TRPO, make_actor, make_critic
from sparsefly.envs import make_env
from sparsefly.training import Trainer

env = make_env("plume_memory", num_envs=16, seed=0)
actor = make_actor(env, hidden=(32,), memory="lstm", sparsity=0.5)
trainer = Trainer(TRPO(actor, make_critic(env, memory="lstm")), env, frames_per_batch=512)
for stats in trainer.iterate(total_frames=1024):  # the loop body replaces callbacks
    print(stats.frames, stats.episode_return, stats.metrics["agent/kl"], stats.notes)
print(trainer.evaluate(episodes=8).success_rate)

from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal

from sparsefly.agents import PPO, apply_masks

body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), NormalParamExtractor())
apply_masks(body, {"0.weight": [[1], [0], [1], [1]]})
module = TensorDictModule(body, ["observation"], ["loc", "scale"])
actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal)
trainer = Trainer(PPO(actor, nn.Linear(3, 1)), env, frames_per_batch=128)
print(next(trainer.iterate(128)).actor_sparsity)
