all:
  env: {num_envs: 256}
  total_frames: 2_000_000
ppo:
  agent: {epochs: 2, learning_rate: 3.0e-3}
trpo:
  agent: {max_kl: 0.02, fisher_fraction: 0.25}
