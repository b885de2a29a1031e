# The critic can't see where the fly is. Leaning on it (short rollouts, a lower λ) biases the
# gradient towards flying straight upwind, whatever the odour.
all:
  env: {num_envs: 256}
  frames_per_batch: 32768
  total_frames: 8_000_000
  actor: {log_std: 0.0}
  agent: {gamma: 0.995}
ppo:
  agent: {epochs: 2, minibatch_size: 2048, learning_rate: 3.0e-3, gae_lambda: 0.99, entropy_weight: 0.005}
trpo:
  total_frames: 5_000_000
  agent: {max_kl: 0.02, fisher_fraction: 0.125, critic_epochs: 2, minibatch_size: 2048, gae_lambda: 0.99, entropy_weight: 0.005}
online_ac:
  agent: {gamma: 0.98}
  total_frames: 4_000_000
lstm:
  env: {num_envs: 128}
  frames_per_batch: 8192
  total_frames: 3_000_000
  actor: {hidden: [64]}
  critic: {hidden: [64]}
  agent: {learning_rate: 3.0e-3}
