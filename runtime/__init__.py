"""Devices, back ends and executables: all that runs a graph."""

from .cache import own_source as own_source  # Notes the files before more of them are loaded.
