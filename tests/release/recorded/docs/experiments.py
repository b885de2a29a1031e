from sparsefly.agents import PPO, make_actor, make_critic
from sparsefly.envs import make_env
from sparsefly.training import Run, Trainer, load_policy, read_metrics


def build():
    env = make_env("hover", num_envs=8, seed=0)
    agent = PPO(make_actor(env, sparsity=0.5), make_critic(env))
    return Trainer(agent, env, frames_per_batch=256)


with Run(build(), "runs/first", config={"sparsity": 0.5}, tracking=False) as run:
    for stats in run.iterate(total_frames=512):
        print(stats.frames, stats.episode_return)

print(run.summary["eval_return"], read_metrics("runs/first")[-1]["agent/grad_norm"])
policy = load_policy("runs/first")

run = Run(build(), "runs/first", resume=True, tracking=False, eval_episodes=0)
for stats in run.iterate(total_frames=768):
    assert stats.iteration == 3
