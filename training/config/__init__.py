"""From presets, YAML and overrides to a trainer."""
