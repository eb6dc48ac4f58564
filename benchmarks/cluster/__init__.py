"""Reliability and the gateway, measured on the test cluster."""
