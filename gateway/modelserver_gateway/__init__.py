"""Routes requests to replicas, found in Kubernetes or given by `run`."""
