"""The release's number, which the command prints and a saved file records."""

__version__ = "0.1.0"
