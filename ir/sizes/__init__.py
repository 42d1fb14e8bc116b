"""Numbers that depend on named dimensions, and what a capture has assumed about them."""

from .encoding import decode, encode
from .expressions import (
    Formula,
    Size,
    Symbolic,
    bind,
    example_of,
    is_symbolic,
    maximum,
    minimum,
    named_dim,
    names_in,
)

__all__ = [
    "Formula",
    "Size",
    "Symbolic",
    "bind",
    "decode",
    "encode",
    "example_of",
    "is_symbolic",
    "maximum",
    "minimum",
    "named_dim",
    "names_in",
]
