# @package _global_
# TRPO with LSTMs, pruned gradually to 80% sparsity
defaults: [lstm_trpo, _self_]
sparsity: 0.8
pruning:
  method: gradual
