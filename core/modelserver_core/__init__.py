"""What two programs must agree on. No I/O happens here."""

__version__ = "0.1.0"
