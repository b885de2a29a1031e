# @package _global_
# TorchRL's MultiSyncCollector, in collector.workers processes
collector:
  kind: multi_sync
