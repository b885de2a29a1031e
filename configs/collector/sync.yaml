# TorchRL's Collector
kind: sync
