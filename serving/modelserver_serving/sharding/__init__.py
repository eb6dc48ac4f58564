"""A sharded model's worker."""
