"""Turns each ModelServer into Kubernetes objects and a status. Internal: not a public Python API."""
