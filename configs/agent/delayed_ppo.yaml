# @package _global_
# PPO whose gradients arrive four steps late
defaults: [ppo, _self_]
agent:
  delay: 4
