# @package _global_
# Turn towards a drifting bar
env:
  name: fixation
