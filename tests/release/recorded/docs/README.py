from sparsefly.agents import PPO, GradualPruning, make_actor, make_critic
from sparsefly.envs import make_env
from sparsefly.training import Trainer

env = make_env("hover", num_envs=256, seed=0)  # a fly task or a Gymnasium id
agent = PPO(make_actor(env), make_critic(env), epochs=2, learning_rate=3e-3)
trainer = Trainer(agent, env, schedules=[GradualPruning(0.9)])
for stats in trainer.iterate(total_frames=1_500_000):
    print(stats.frames, stats.episode_return, stats.actor_sparsity)
print(trainer.evaluate().success_rate)
