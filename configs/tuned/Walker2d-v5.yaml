ppo:
  agent: {learning_rate: 8.0e-4, recompute_advantages: true}
trpo:
  agent: {max_kl: 0.025, cg_steps: 15, damping: 0.05}
# A gait can take over half of the run to appear, and pruning before that often prevents it.
sparse_ppo: &sparse
  pruning: {start: 0.7, end: 0.9, scope: global, by: fisher, refit: true}
sparse_trpo: *sparse
# With the critic pruned too, the pair needs longer to recover.
sparse_critic_ppo: &both
  pruning: {start: 0.4, end: 0.8}
sparse_critic_trpo: *both
