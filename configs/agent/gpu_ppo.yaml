# @package _global_
# PPO on 2,048 envs, for a GPU. It has not been tuned or run on one
defaults: [ppo, _self_]
env:
  num_envs: 2048
frames_per_batch: 262144
total_frames: 24_000_000
agent:
  epochs: 4
  minibatch_size: 16384
