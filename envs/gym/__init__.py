"""Gymnasium's envs as TorchRL envs, and the fly tasks as Gymnasium envs."""
