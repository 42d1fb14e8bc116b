"""Devices, back ends and executables: all that runs a graph."""

from . import own_source as own_source  # Notes how the files stand before more of them are loaded.
