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
  # Slow units can sum the flow from the start. Progress is rewarded at once, so a short horizon
  # loses nothing and has far less noise.
  actor: {hidden: [64], memory_span: 200}
  critic: {hidden: [64], memory_span: 200}
  frames_per_batch: 16384
  agent: {gamma: 0.9, gae_lambda: 0.8}
lstm_ppo:
  agent: {minibatch_size: 2048, learning_rate: 8.0e-3}
