# @package _global_
# Find the source of an odour
env:
  name: plume
