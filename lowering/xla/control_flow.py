"""Branches and loops as `jax.lax`."""
