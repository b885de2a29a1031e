# @package _global_
# TRPO with a dense actor
agent:
  algorithm: trpo
