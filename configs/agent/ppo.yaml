# @package _global_
# PPO with a dense actor
agent:
  algorithm: ppo
