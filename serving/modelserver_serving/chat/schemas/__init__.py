"""Reads clients' JSON schemas, for the grammars that enforce them and the parsers that need their types."""
