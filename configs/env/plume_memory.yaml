# @package _global_
# The same with three senses only, which needs memory
env:
  name: plume_memory
