# @package _global_
# TRPO with an LSTM in the actor and the critic
defaults: [trpo, _self_]
actor:
  memory: lstm
critic:
  memory: lstm
