# @package _global_
# Stay upright and in place through gusts
env:
  name: hover
