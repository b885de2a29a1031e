# A policy that never falls gets no useful gradient, and drifts. The entropy bonus keeps it
# exploring, and pruning ends early enough to be repaired.
all:
  total_frames: 196_608
ppo:
  env: {num_envs: 32}
  frames_per_batch: 1024
  agent: {epochs: 4, learning_rate: 1.0e-3, entropy_weight: 0.01}
sparse_ppo:
  pruning: {start: 0.05, end: 0.4}
trpo:
  agent: {critic_epochs: 4, minibatch_size: 512, learning_rate: 2.0e-3, entropy_weight: 0.01}
sparse_trpo:
  pruning: {start: 0.05, end: 0.4}
