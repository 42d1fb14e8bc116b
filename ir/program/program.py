"""A graph with all that a call of it needs. A capture gives one, and so does a file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from ..errors import GuardError, InvalidGraphError
from ..graph import Graph
from ..passes import bind_dims
from ..sizes import bind
from ..sizes.dimensions import Dimensions, describe
from .effects import Effect, WriteBack
from .guards import Conditions, Guard
from .origins import NumberOrigin
from .signature import Signature
from .tensors import Overlap, TensorInput, TensorRecipe
from .trees import Constant, Tree


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Program:
    graph: Graph
    signature: Signature
    tensors: Sequence[TensorInput]
    """Those that are `in_graph` are its arguments and its state, in order."""
    numbers: Sequence[NumberOrigin]
    """The graph's number inputs, followed by those that only the conditions read."""
    guards: Sequence[Guard] = ()
    conditions: Conditions
    overlaps: Set[Overlap] = frozenset()
    """The tensors that share written memory. No others may."""
    dimensions: Dimensions | None = None
    """Set if it has named dimensions, which need sizes before it can be compiled."""
    recipes: Sequence[TensorRecipe]
    write_backs: Sequence[WriteBack]
    effects: Sequence[Effect] = ()
    result: Tree
    kept: Sequence[str] = ()
    """The Python numbers that a traced graph has built in, and does not check."""

    def signature_at(self, sizes: Mapping[str, int]) -> Signature:
        bound = functools.cache(lambda x: bind(x, sizes))  # The layers of a cache are all alike.
        signature = self.signature.with_shapes(lambda tensor: bound(tuple(tensor.shape)))
        rebound = [
            x._replace(tree=bind(x.tree, sizes)) if type(x.tree) is Constant else x
            for x in signature.rebound
        ]
        return replace(signature, rebound=rebound, strides=[*map(bound, signature.strides)])

    def at(self, sizes: Mapping[str, int]) -> Program:
        """The program with these sizes for its named dimensions."""
        if self.dimensions is None:
            return self
        return replace(
            self,
            graph=bind_dims(self.graph, sizes),
            signature=self.signature_at(sizes),
            tensors=[replace(x, metadata=bind(x.metadata, sizes)) for x in self.tensors],
            conditions=self.conditions._replace(graph=bind_dims(self.conditions.graph, sizes)),
            dimensions=None,
            recipes=[replace(x, view=bind(x.view, sizes)) for x in self.recipes],
        )

    def __str__(self) -> str:
        """All but the graph, which prints by itself."""
        # A container's length is guarded once for each of its slots, and is shown once.
        return "\n  ".join(dict.fromkeys([f"program({self.signature}):", *self._lines()]))

    def _lines(self) -> Iterator[str]:
        yield from (f"takes {name}: {tree}" for name, tree in self.signature.parameters.items())
        yield from (f"takes {slot}: {tree}" for slot, tree in self.signature.rebound)
        yield from map(str, self.tensors)
        yield from (f"number: {origin}" for origin in self.numbers)
        yield from (f"keeps {number}" for number in self.kept)
        yield from (f"guard {guard}" for guard in self.guards if not guard.is_incidental)
        if count := sum(guard.is_incidental for guard in self.guards):
            yield f"guard {count:,} more slots, by which code was found or which libraries read"
        yield from (f"guard against: {check.message}" for check in self.conditions.graph.checks)
        for first, second, distance in sorted(self.overlaps):
            names = self.tensors[second].name, self.tensors[first].name
            yield f"guard {names[0]} starts {distance} bytes after {names[1]}"
        yield from str(self.dimensions or "").splitlines()
        yield from (f"write {self.tensors[i].name} <- output {x}" for i, x in self.write_backs)
        yield from (f"build tensor {i} = {recipe}" for i, recipe in enumerate(self.recipes))
        yield from (f"effect {effect}" for effect in self.effects)
        yield f"return {self.result}"


@contextlib.contextmanager
def invalid_sizes_refused(sizes: Mapping[str, int]) -> Iterator[None]:
    """Around `Program.at` for a call's sizes, where an invalid graph is the caller's fault."""
    try:
        yield
    except InvalidGraphError as error:
        raise GuardError(f"{describe(sizes)}, for which the graph is not valid: {error}") from None
