"""Finds, downloads, converts and caches a model's files."""
