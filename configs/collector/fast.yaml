# @package _global_
# In this process, without per-step overhead
collector:
  kind: fast
