"""Numba kernels, for float32 on the CPU."""
