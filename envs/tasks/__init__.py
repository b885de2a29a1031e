"""The fly tasks."""
