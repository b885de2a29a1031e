"""The algorithms, their losses and advantages, in plain torch."""
