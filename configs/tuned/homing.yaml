all:
  # Rollouts are long enough for gradients to reach the start of a trip. Training on shorter trips
  # too is the curriculum; evaluation always flies the full length.
  env: {num_envs: 64, min_outbound_fraction: 0.2}
  total_frames: 2_000_000
ppo:
  agent: {epochs: 3, minibatch_size: 1024, learning_rate: 3.0e-3}
trpo:
  agent: {max_kl: 0.02, fisher_fraction: 0.25, learning_rate: 3.0e-3}
lstm:
  actor: {hidden: [64]}
  critic: {hidden: [64]}
