"""Code for graphs with named dimensions: for a range of sizes, or else for one call's."""

from __future__ import annotations

import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from ...ir.graph import Graph
from ...ir.options import Options
from ...ir.passes import bind_dims
from ...ir.passes.direct_convolutions import direct_convolutions
from ...ir.program.program import invalid_sizes_refused
from ...ir.program.sized import SizedProgram
from ...ir.sizes import is_symbolic
from ...ir.sizes.dimensions import Dimensions, Ranges
from ...lowering.ranges.buckets import Buckets, describe_ranges
from ...lowering.ranges.ops import UnservedError
from ...lowering.ranges.padding import PaddedGraph, pad_graph
from ..backend import Backend
from ..call.checked import CheckedExecutable, Sizing

logger = logging.getLogger("wholestep")
CALLS_FOR_OWN_CODE = 1000
"""Code for the exact sizes is a few percent faster, so it takes this many to repay compiling."""
Compile = Callable[[Graph], CheckedExecutable]
Code = TypeVar("Code")


class RangeCode(Generic[Code]):
    """What has been built for the ranges of one graph. It does not keep that graph alive."""

    def __init__(
        self, graph: Graph, dimensions: Dimensions, stated: Ranges, winograd: bool = True
    ) -> None:
        self._buckets, self._winograd = Buckets(graph, dimensions, stated), winograd
        self._built: dict[tuple[object, ...], tuple[PaddedGraph, Code] | str] = {}
        """By range. A string says why that has no code."""
        self._is_narrow: bool | None = None

    def at(
        self,
        graph: Graph,
        sizes: Mapping[str, int],
        backend: Backend,
        build: Callable[[Graph], Code],
    ) -> tuple[Code, list[float], Ranges]:
        """The code for these sizes, the numbers that it takes, and its range. Or UnservedError."""
        if not backend.takes_sizes:
            raise UnservedError("this device has no code that takes sizes at run time")
        if self._is_narrow is None:
            named = (x for x in graph.nodes if any(is_symbolic(y.shape) for y in x.operands))
            self._is_narrow = any(map(backend.computes_padding, named))
        ranges = self._buckets.around(sizes, self._is_narrow)
        if (key := tuple(ranges.items())) not in self._built:
            try:
                marked = graph if self._winograd else direct_convolutions(graph)
                padded = pad_graph(marked, ranges, backend.claims)
                self._built[key] = padded, build(padded.graph)
            except UnservedError as error:
                self._built[key] = str(error)
        if isinstance(found := self._built[key], str):
            raise UnservedError(found)
        return found[1], found[0].numbers_at(sizes), ranges


class RangeCompiler:
    """Compiles the graphs with named dimensions of one function or file."""

    def __init__(self, options: Options, stated: Ranges | None = None) -> None:
        """A file has `stated` ranges, and never compiles for a size because it comes back."""
        self._options, self._stated = options, stated
        self._code: weakref.WeakKeyDictionary[Graph, RangeCode[CheckedExecutable]]
        self._code = weakref.WeakKeyDictionary()
        self._recurring: set[frozenset[tuple[str, int]]] = set()

    def for_sizes(self, program: SizedProgram, backend: Backend, compile: Compile) -> Compile:
        """What compiles the graphs of one variant."""
        sizes, dimensions = program.sizes, program.dimensions
        assert dimensions is not None
        obstacle = "check_nan looks at every element" * self._options.check_nan
        if (key := frozenset(sizes.items())) in self._recurring:
            self._recurring.remove(key)
            obstacle = f"they have come back {CALLS_FOR_OWN_CODE:,} times"
        return functools.partial(self._compile, sizes, dimensions, backend, compile, obstacle)

    def _compile(
        self,
        sizes: Mapping[str, int],
        dimensions: Dimensions,
        backend: Backend,
        compile: Compile,
        obstacle: str,
        graph: Graph,
    ) -> CheckedExecutable:
        try:
            if obstacle:
                raise UnservedError(obstacle)
            if graph not in self._code:
                self._code[graph] = RangeCode(
                    graph, dimensions, self._stated or {}, self._options.winograd
                )
            shared, numbers, ranges = self._code[graph].at(graph, sizes, backend, compile)
        except UnservedError as error:
            note = f"compiled for these sizes alone, since {error}"
            logger.info("%s: %s", dict(sizes), note)
            with invalid_sizes_refused(sizes):
                exact = bind_dims(graph, sizes)
            return compile(exact).at(Sizing(graph, sizes, [], note))
        note = f"one piece of code serves {describe_ranges(ranges)}"
        executable = shared.at(Sizing(graph, sizes, numbers, note))
        if self._stated is None and any(low < high for low, high in ranges.values()):
            executable.expiry = functools.partial(self._expiry, sizes, itertools.count(1))
        return executable

    def _expiry(
        self, sizes: Mapping[str, int], calls: itertools.count[int], _: object
    ) -> str | None:
        if next(calls) <= CALLS_FOR_OWN_CODE:
            return None
        self._recurring.add(frozenset(sizes.items()))
        return "these sizes keep coming back"
