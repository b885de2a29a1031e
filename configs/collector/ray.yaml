# @package _global_
# TorchRL's RayCollector, on a local Ray or at collector.address
collector:
  kind: ray
