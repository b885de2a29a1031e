# TorchRL's MultiSyncCollector, in collector.workers processes
kind: multi_sync
