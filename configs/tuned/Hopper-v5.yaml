# With a longer horizon and less exploration, some seeds settle for standing still.
ppo:
  actor: {log_std: -0.3}
  agent: {epochs: 8, recompute_advantages: true}
trpo:
  actor: {log_std: -0.2}
  agent: {max_kl: 0.025, cg_steps: 15, damping: 0.05}
# Pruning waits for a gait, which some seeds find late.
sparse_ppo: &sparse
  pruning: {start: 0.7, end: 0.9, scope: global, by: fisher, refit: true}
sparse_trpo: *sparse
# With the critic pruned too, the pair needs longer to recover.
sparse_critic_ppo: &both
  pruning: {start: 0.4, end: 0.8}
sparse_critic_trpo: *both
