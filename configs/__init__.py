"""Hydra presets. They hold only what differs from the defaults in the Python signatures."""
