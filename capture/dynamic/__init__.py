"""Capture with named dimensions. See docs/dynamic_shapes.md."""
