"""Lowers a graph to a JAX function, from which JAX makes StableHLO for XLA."""

# Importing these adds their lowerings to the table.
from . import control_flow as control_flow
from . import linalg as linalg
from .function import jax_function
from .pipeline import prepare

__all__ = ["jax_function", "prepare"]
