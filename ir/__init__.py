"""The typed, pure SSA form that capture produces and every back end consumes."""

from . import ops as ops  # Registers the op definitions that values are built from.
