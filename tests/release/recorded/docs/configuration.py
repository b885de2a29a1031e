from sparsefly.training import build_trainer, resolve

config = resolve(["agent=ppo", "env=hover", "env.num_envs=16", "frames_per_batch=512"])
for stats in build_trainer(config).iterate(total_frames=1024):
    print(stats.frames, stats.episode_return)
