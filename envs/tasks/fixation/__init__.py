"""Fixating a bar."""
