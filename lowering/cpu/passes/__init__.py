"""Rewrites of a graph into the forms that the CPU's kernels compute."""
