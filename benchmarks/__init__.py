"""Measures ModelServer against its peers: `make bench`."""
