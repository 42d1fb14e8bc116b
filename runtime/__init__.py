"""Devices, back ends and executables: all that runs a graph."""
