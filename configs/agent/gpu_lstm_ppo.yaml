# @package _global_
# PPO with LSTMs on 1,024 envs, for a GPU. It has not been tuned or run on one
defaults: [lstm_ppo, _self_]
env:
  num_envs: 1024
frames_per_batch: 65536
total_frames: 10_000_000
agent:
  epochs: 3
  minibatch_size: 16384
