"""Fourier transforms: cut to the modes that matter, split by length, and computed in a kernel."""
