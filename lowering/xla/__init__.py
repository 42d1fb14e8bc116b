"""Lowers a graph to a JAX function, from which JAX makes StableHLO for XLA."""

from . import fft as fft
from . import linalg as linalg
from .function import is_lowered, jax_function
from .pipeline import prepare

__all__ = ["is_lowered", "jax_function", "prepare"]
