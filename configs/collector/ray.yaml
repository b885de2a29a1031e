# TorchRL's RayCollector, on a local Ray or at collector.address
kind: ray
