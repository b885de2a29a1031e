# @package _global_
# PPO with an actor wired from a connectome
defaults: [ppo, _self_]
actor:
  kind: connectome
