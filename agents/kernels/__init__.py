"""Compiled CPU kernels. Each sits behind a function that also has a plain-torch form."""
