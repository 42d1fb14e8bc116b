"""WGSL functions that kernels call. A module gets only those that it needs, found by name."""
