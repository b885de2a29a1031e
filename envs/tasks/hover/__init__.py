"""Hovering."""
