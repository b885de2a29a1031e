# @package _global_
# PPO with an LSTM in the actor and the critic
defaults: [ppo, _self_]
actor:
  memory: lstm
critic:
  memory: lstm
