"""Lowers a graph to a JAX function, from which JAX makes StableHLO for XLA."""

from . import linalg as linalg  # Adds its lowerings to the table.
from .function import jax_function
from .pipeline import prepare

__all__ = ["jax_function", "prepare"]
