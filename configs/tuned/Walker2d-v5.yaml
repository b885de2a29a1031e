ppo:
  agent: {learning_rate: 8.0e-4, recompute_advantages: true}
trpo:
  agent: {max_kl: 0.025, cg_steps: 15, damping: 0.05}
sparse_ppo:
  pruning: {start: 0.1, end: 0.6}
sparse_trpo:
  pruning: {start: 0.1, end: 0.6}
