"""Devices, back ends and executables: all that runs a graph."""

# Imported first, so that it sees the source files as they were when the rest was loaded.
from .cache import versions as versions
