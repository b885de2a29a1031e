"""Tracking an odour plume."""
