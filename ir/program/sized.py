"""A program with named dimensions, as the calls of one set of sizes see it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..passes import bind_dims
from ..sizes import bind, names_in
from .program import Program


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SizedProgram(Program):
    """Only its graph still has named dimensions, so that one piece of code can serve many sizes."""

    sizes: Mapping[str, int]


class Sizer:
    """Gives a program sizes. New sizes are common, so it finds once which parts need them."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._named = [i for i, x in enumerate(program.tensors) if names_in(x.metadata)]
        nodes = program.conditions.graph.nodes
        self._binds_conditions = any(names_in((x.shape, *x.attrs.values())) for x in nodes)

    def at(self, sizes: Mapping[str, int]) -> SizedProgram:
        program = self._program
        tensors, conditions = list(program.tensors), program.conditions
        bound = functools.cache(lambda x: bind(x, sizes))  # The layers of a cache are all alike.
        for index in self._named:
            tensors[index] = replace(tensors[index], metadata=bound(tensors[index].metadata))
        if self._binds_conditions:
            conditions = conditions._replace(graph=bind_dims(conditions.graph, sizes))
        fields: dict[str, Any] = vars(program) | {
            "signature": program.signature_at(sizes),
            "tensors": tensors,
            "conditions": conditions,
            "recipes": [replace(x, view=bound(x.view)) if x.view else x for x in program.recipes],
        }
        return SizedProgram(**fields, sizes=sizes)
