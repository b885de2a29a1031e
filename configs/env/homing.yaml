# @package _global_
# Return to an unmarked start
env:
  name: homing
