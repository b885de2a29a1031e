"""Faster forms of the stages of acting and learning."""
