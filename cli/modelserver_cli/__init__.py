"""The `modelserver` command."""
