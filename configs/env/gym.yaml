# @package _global_
# Any Gymnasium task, named by env.id
env:
  name: gym
