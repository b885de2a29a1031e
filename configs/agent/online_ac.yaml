# @package _global_
# An actor-critic that learns at every step
agent:
  algorithm: online_ac
