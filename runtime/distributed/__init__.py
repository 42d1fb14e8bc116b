"""Runs a graph's collectives on the user's own process groups, between its kernels."""
