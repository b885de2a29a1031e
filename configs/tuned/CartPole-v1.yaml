all:
  total_frames: 196_608
  agent: {gamma: 0.98}
ppo:
  env: {num_envs: 32}
  frames_per_batch: 1024
  agent: {epochs: 4, learning_rate: 2.0e-3, gae_lambda: 0.9}
sparse_ppo:
  # A policy that never falls gets no gradient, so it could not repair what later pruning breaks.
  pruning: {start: 0.05, end: 0.4}
trpo:
  agent: {gae_lambda: 0.9, critic_epochs: 4, minibatch_size: 512, learning_rate: 2.0e-3}
sparse_trpo:
  pruning: {start: 0.05, end: 0.4}
