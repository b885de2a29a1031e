# @package _global_
# TorchRL's Collector
collector:
  kind: sync
