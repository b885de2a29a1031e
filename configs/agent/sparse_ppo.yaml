# @package _global_
# PPO, pruned gradually to 90% sparsity
defaults: [ppo, _self_]
sparsity: 0.9
pruning:
  method: gradual
