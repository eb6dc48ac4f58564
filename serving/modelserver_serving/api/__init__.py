"""The HTTP API. It runs no model and never blocks its event loop."""
