all:
  env: {num_envs: 512}
  frames_per_batch: 16384
  total_frames: 8_000_000
ppo:
  agent: {epochs: 2, minibatch_size: 2048, learning_rate: 2.0e-3, entropy_weight: 0.005}
trpo:
  total_frames: 5_000_000
  agent: {max_kl: 0.02, fisher_fraction: 0.125, critic_epochs: 2, minibatch_size: 2048, entropy_weight: 0.005}
online_ac:
  total_frames: 4_000_000
lstm:
  env: {num_envs: 128}
  frames_per_batch: 8192
  total_frames: 3_000_000
  actor: {hidden: [64]}
  critic: {hidden: [64]}
  agent: {learning_rate: 3.0e-3}
