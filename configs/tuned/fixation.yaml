all:
  env: {num_envs: 64}
  frames_per_batch: 2048
  total_frames: 400_000
  actor: {channels: [4, 4], hidden: [32]}
  critic: {channels: [4, 4], hidden: [32]}
  agent: {gamma: 0.95}
ppo:
  agent: {epochs: 2, learning_rate: 2.0e-3}
trpo:
  agent: {fisher_fraction: 0.25}
