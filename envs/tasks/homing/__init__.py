"""Path integration."""
