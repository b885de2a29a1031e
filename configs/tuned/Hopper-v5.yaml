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
# Few weights need a higher rate, at which σ would collapse without the entropy bonus.
pruned_critic_ppo:
  pruning: {start: 0.2, end: 0.8, interval: 0.01, rate_exponent: 0.5}
  agent: {entropy_weight: 0.009, gamma: 0.993} # or it speeds up until it falls
pruned_critic_trpo:
  pruning: {start: 0.2, end: 0.8, interval: 0.01}
