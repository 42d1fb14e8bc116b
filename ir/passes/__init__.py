"""Pure functions from a graph to an equivalent graph, each about linear in its size."""

from .bind_dims import bind_dims
from .expand import expand_composites
from .pipeline import simplify

__all__ = ["bind_dims", "expand_composites", "simplify"]
