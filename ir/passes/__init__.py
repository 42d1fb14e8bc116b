"""Pure functions from a graph to an equivalent graph, each about linear in its size."""

from .bind_dims import bind_dims
from .expand import expand_composites
from .pipeline import simplify
from .watch import after_pass, run_passes

__all__ = ["after_pass", "bind_dims", "expand_composites", "run_passes", "simplify"]
