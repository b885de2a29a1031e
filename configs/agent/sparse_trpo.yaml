# @package _global_
# TRPO, pruned gradually to 90% sparsity
defaults: [trpo, _self_]
sparsity: 0.9
pruning:
  method: gradual
