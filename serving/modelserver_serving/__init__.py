"""All that runs in a model's pod. Internal: nothing here is a public Python API."""
