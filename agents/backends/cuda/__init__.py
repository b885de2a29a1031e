"""CUDA graphs of the plain code. `graphs.py` says how the parts fit."""
