"""Compiled code that is kept: in memory, on disk, and the versions that it is valid for."""
