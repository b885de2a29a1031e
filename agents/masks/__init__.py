"""Masked layers, the rules that choose masks, and the schedules that change them."""
