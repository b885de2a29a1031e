# Presets hold only what differs from the defaults, which are written in Python.
defaults:
  - agent: sparse_ppo
  - env: plume
  - collector: fast
