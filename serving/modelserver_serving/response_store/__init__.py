"""Keeps the Responses API's responses, in a replica's memory or in a database that all replicas share."""
