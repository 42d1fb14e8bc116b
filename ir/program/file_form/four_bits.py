"""A file stores an int8 weight at half its width if all its values fit four bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ... import ops
from ...graph import Graph, Role
from ...interpreter import Interpreter
from ...passes.nibbles import (
    are_nibbles,
    could_be_nibbles,
    from_nibbles,
    packed_type,
    to_nibbles,
    with_nibbles,
)
from ...types import Array
from ..program import Program
from .contents import Contents, saved_program

Reader = Callable[[str], Array]


def with_four_bit_weights(contents: Contents, read: Reader) -> tuple[Contents, Reader]:
    """The graphs unpack each such weight as they read it."""
    written = {x.name for case in contents.cases for x in case.tensors if x.written}
    candidates = (name for name, type in contents.tensors.items() if could_be_nibbles(type))
    names = {name for name in candidates if name not in written and are_nibbles(read(name))}
    if not names:
        return contents, read

    def unpacking(graph: Graph) -> Graph:
        state = enumerate(x.name for x in graph.inputs if x.role is Role.STATE)
        return with_nibbles(graph, {number for number, name in state if name in names})

    def narrowed(case: Program) -> Program:
        graphs = unpacking(case.graph), unpacking(case.conditions.graph)
        return saved_program(
            case.signature, *graphs, case.result, case.write_backs, case.dimensions
        )

    weights = contents.state_dict.items()
    contents = replace(
        contents,
        cases=[*map(narrowed, contents.cases)],
        tensors={
            name: packed_type(x) if name in names else x for name, x in contents.tensors.items()
        },
        state_dict={
            key: x._replace(has_nibbles=True) if x.tensor in names else x for key, x in weights
        },
    )
    return contents, lambda name: to_nibbles(read(name)) if name in names else read(name)


def unpacked(words: Array) -> Array:
    given = ops.placeholder(words.dtype, words.shape)
    return Interpreter([given], [from_nibbles(given)])([words])[0]
