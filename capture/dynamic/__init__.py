"""Capture with named dimensions. See docs/named_dimensions.md."""
