ppo:
  agent: {learning_rate: 8.0e-4, recompute_advantages: true}
trpo:
  agent: {max_kl: 0.025, cg_steps: 15, damping: 0.05}
# A gait can take over half of the run to appear, and pruning before that often prevents it.
sparse_ppo: &sparse
  pruning: {start: 0.7, end: 0.9, scope: global, by: fisher, refit: true}
sparse_trpo: *sparse
# Few weights need a higher rate, at which σ would collapse without the entropy bonus.
pruned_critic_ppo:
  pruning: {start: 0.2, end: 0.8, interval: 0.01, rate_exponent: 0.5}
  agent: {entropy_weight: 0.005}
pruned_critic_trpo:
  pruning: {start: 0.2, end: 0.8, interval: 0.01}
