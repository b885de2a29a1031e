all:
  env: {num_envs: 128}
  total_frames: 3_000_000
ppo:
  agent: {epochs: 2, learning_rate: 3.0e-3, entropy_weight: 0.005}
trpo:
  agent: {max_kl: 0.02, fisher_fraction: 0.125, critic_epochs: 2, learning_rate: 3.0e-3, entropy_weight: 0.005}
lstm:
  actor: {hidden: [64]}
  critic: {hidden: [64]}
